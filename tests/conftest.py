import gc
import os
import sys

import pytest
from hypothesis import HealthCheck, settings

# Without the cache, which container images often turn off, hundreds of processes each compile their imports.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# Idle BLAS threads spin.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# Imports and long lists of rows are no garbage, but the default would sweep them again and again.
gc.set_threshold(100_000)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.register_profile("long", settings.get_profile("quick"), derandomize=False, max_examples=3000)
settings.load_profile("quick")
pytest.register_assert_rewrite("tests.support")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True, scope="session")
def on_this_machine_only(tmp_path_factory):
    """Point the S3 libraries at a closed local port. By default they ask a metadata address, and then go to AWS."""
    empty = tmp_path_factory.mktemp("aws") / "empty"
    empty.touch()
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith(("AWS_", "FSSPEC_")) or "proxy" in name.lower()
        ]:
            patch.delenv(name)
        settings = {
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_ENDPOINT_URL": "http://127.0.0.1:1",
            "AWS_ACCESS_KEY_ID": "made-up-key",
            "AWS_SECRET_ACCESS_KEY": "made-up-secret",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_MAX_ATTEMPTS": "1",
            "AWS_CONFIG_FILE": str(empty),
            "AWS_SHARED_CREDENTIALS_FILE": str(empty),
            "TMPDIR": str(tmp_path_factory.mktemp("temp")),
        }
        for name, value in settings.items():
            patch.setenv(name, value)
        yield


def pytest_collection_finish():
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--spill", action="store_true", help="make every in-process run go beyond memory")
    parser.addoption("--stress", type=int, default=24, help="how many random cases test_stress.py draws")


@pytest.fixture(autouse=True)
def beyond_memory_if_asked(request):
    from tests.support import tuned

    with tuned(spill_bytes=1 << 16 if request.config.getoption("spill") else None):
        yield


@pytest.fixture
def quick_retries():
    from tests.support import tuned

    with tuned(retry_seconds=0.01):
        yield
