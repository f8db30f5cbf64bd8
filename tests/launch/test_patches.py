"""The changes to Flower and Ray, in a process of their own."""

import subprocess
import sys

from tests.support.real_flower import environment

PROGRAM = """
import os, pkgutil
import flwr.simulation
from fedflower.base import patches
from fedflower.base.errors import RunError

# What plain `flwr run` does first.
import fedflower.client_app
from ray._private.authentication.authentication_utils import is_token_auth_enabled
assert is_token_auth_enabled() and len(os.environ["RAY_AUTH_TOKEN"]) == 64

import ray
ray.init = lambda **options: None
targets, find = set(), patches.find
patches.find = lambda target: targets.add(target) or find(target)

def patch_all():
    patches.mend_the_simulation()
    patches.dispatch_without_delay()
    patches.start_ray({}, None)
    patches.silence_flowers_tracebacks()

patch_all()
for target in sorted(name for name in targets if ":" in name):
    cut = max(target.rfind("."), target.find(":"))
    owner, name = pkgutil.resolve_name(target[:cut]), target[cut + 1 :]
    holders = [each for each in [owner, *getattr(owner, "__mro__", ()), type(owner)] if name in vars(each)]
    originals = {each: vars(each)[name] for each in holders}
    for holder in originals:
        delattr(holder, name)
    try:
        patch_all()
    except RunError as error:
        assert target[:cut] in str(error) and name in str(error), error
        print(name)
    else:
        raise AssertionError(f"{target} is not missed")
    for holder, original in originals.items():
        setattr(holder, name, original)
"""


def test_ray_gets_a_token_under_flwr_run_and_each_patch_misses_its_target(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment(RAY_TMPDIR=tmp_path), capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    silent_otherwise = {"ThreadPoolExecutor", "add_messages_to_queue", "RayParams", "start_api_server"}
    assert silent_otherwise < set(done.stdout.split())
