"""The peer methods that read source labels open from the pickles of release 0.2.0.

With that release installed, `python -m compat.test_labeled_method_pickles` writes the fixture again.
"""

import gzip
import pickle

import pytest
import torch
from compat import release_0_2 as release

from pft3a_fast import methods

FIXTURE_PATH = release.DIRECTORY / "labeled_methods.gz"
METHOD_OPTIONS = {"AdapTable": {"batch_rows": 8, "epochs": 1}, "BBSE": {}}


@pytest.mark.parametrize("name", METHOD_OPTIONS)
def test_labeled_method_predicts_as_recorded(name):
    payload, expected = pickle.loads(gzip.decompress(FIXTURE_PATH.read_bytes()))[name]
    method = pickle.loads(payload)
    assert type(method) is getattr(methods, name)
    torch.testing.assert_close(method(release.sample_query(name)), torch.tensor(expected), atol=1e-4, rtol=1e-4)


if __name__ == "__main__":
    fixtures = {}
    for name, options in METHOD_OPTIONS.items():
        source = release.sample_rows(64, release.SOURCE_PRIOR, seed=0)
        method = getattr(methods, name)(release.build_peer_model(), *source, **options)
        method(release.sample_rows(64, 0.7, seed=1)[0])
        fixtures[name] = pickle.dumps(method), method(release.sample_query(name)).tolist()
    FIXTURE_PATH.write_bytes(gzip.compress(pickle.dumps(fixtures), mtime=0))
