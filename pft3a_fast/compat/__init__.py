"""Opens what earlier releases saved. No other package knows their formats."""

from pft3a_fast.compat import pickle_aliases
