# Builds the real binding and CUDA sources for the host, under the sanitizers. Needs GCC on x86-64 Linux.
cmake_minimum_required(VERSION 3.25)
project(pft3a_emulation LANGUAGES CXX)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

get_filename_component(csrc ../../csrc ABSOLUTE)
set(with_openmp false)
configure_file("${csrc}/binding/build_facts.h.in" build_facts.h @ONLY)
include_directories(include "${csrc}" "${PROJECT_BINARY_DIR}")
add_compile_definitions(PFT3A_EMULATED=1 PFT3A_WITH_CUDA=1)
set(sanitizers -fsanitize=address,bounds-strict,alignment,shift,signed-integer-overflow -fno-sanitize-recover=all)
add_link_options(${sanitizers} "LINKER:-T,${PROJECT_SOURCE_DIR}/shared_memory.ld")

function(add_kernels name)
  add_library(${name} OBJECT ${ARGN})
  set_source_files_properties(${ARGN} PROPERTIES LANGUAGE CXX)
  # Like nvcc, this fuses multiplications and additions.
  target_compile_options(${name} PRIVATE ${sanitizers} -g1 -O1 -fexpensive-optimizations -march=native -fno-math-errno
                         -fdata-sections -Wall -Wno-unknown-pragmas -Wno-maybe-uninitialized)
endfunction()

add_library(scheduler OBJECT emulation.cpp)
target_compile_options(scheduler PRIVATE -O2 -g1 -fcf-protection=none)
file(GLOB binding_sources CONFIGURE_DEPENDS "${csrc}/binding/*.cpp")
add_library(binding OBJECT ${binding_sources})
target_link_libraries(binding PRIVATE pybind11::module)
set_target_properties(binding PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

function(add_module name)
  pybind11_add_module(${name} NO_EXTRAS)
  target_link_libraries(${name} PRIVATE scheduler binding ${ARGN})
  set_target_properties(${name} PROPERTIES OUTPUT_NAME _native SUFFIX .so LIBRARY_OUTPUT_DIRECTORY ${name})
endfunction()

file(GLOB cuda_sources CONFIGURE_DEPENDS "${csrc}/cuda/*.cu")
add_kernels(kernels ${cuda_sources})
add_module(real kernels)

add_kernels(faulty_kernels faults.cu)
add_executable(faults)
target_link_libraries(faults PRIVATE faulty_kernels scheduler)
target_link_options(faults PRIVATE -no-pie)  # Linux may otherwise load it where older sanitizers keep their heap

# A second module, whose entropy kernel is mutated to read one element past the end of a row.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${csrc}/cuda/entropy.cu")
file(READ "${csrc}/cuda/entropy.cu" source)
string(REPLACE "width, d - 1)]" "width, d)]" source "${source}")
file(WRITE "${PROJECT_BINARY_DIR}/mutated.cu" "${source}")
add_kernels(mutated_kernel "${PROJECT_BINARY_DIR}/mutated.cu")
add_module(mutated mutated_kernel)
target_sources(mutated PRIVATE "$<FILTER:$<TARGET_OBJECTS:kernels>,EXCLUDE,/entropy\\.cu>")
