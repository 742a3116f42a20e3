"""Peer methods, called like `PFT3A`. They are plain PyTorch, written for comparison, and synchronize the device."""

from pft3a_fast.methods.gradient_based.cotta import CoTTA
from pft3a_fast.methods.gradient_based.entropy import EATA, SAR, TENT
from pft3a_fast.methods.gradient_based.ftat import FTAT
from pft3a_fast.methods.gradient_based.ods import ODS
from pft3a_fast.methods.gradient_free.adaptable import AdapTable
from pft3a_fast.methods.gradient_free.lame import LAME
from pft3a_fast.methods.gradient_free.priors import BBSE, EM, DivideByPrior

__all__ = ["BBSE", "EATA", "EM", "FTAT", "LAME", "ODS", "SAR", "TENT", "AdapTable", "CoTTA", "DivideByPrior"]
