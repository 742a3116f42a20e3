"""Benchmarks of the operators and the adapter, shared by `pft3a bench` and the `benchmarks` directory."""

from pft3a_fast.bench import report
from pft3a_fast.bench.cases import Case, ResultMismatchError, Role, build_with_peak_memory, measure_case, prepare_device
from pft3a_fast.bench.inputs import FileInput, ModelInput
from pft3a_fast.bench.suite import list_cases
from pft3a_fast.bench.timing import synchronize_stream, time_interleaved
