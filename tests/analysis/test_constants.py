import json
import math

import pytest
import torch
from torch import nn

from fedflower.analysis import estimate_constants
from fedflower.analysis.constants import largest_curvature, sample_gradients
from fedflower.base.errors import InputError
from fedflower.cli.advise import advise
from fedflower.models.stored import load_model
from fedflower.runs.folder import kept_model_file
from tests.support.stored_runs import invoke, save_model, write_run


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FEDFLOWER_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def regression():
    """Softmax regression, whose gradients and Hessian have closed forms."""
    torch.manual_seed(0)
    model, inputs = nn.Linear(3, 4, bias=False).double(), torch.randn(8, 3).double() + 2
    return model, inputs, torch.arange(8) % 4, model(inputs).softmax(1).detach()


def test_curvature_is_the_hessians_largest_eigenvalue(regression):
    model, inputs, labels, shares = regression
    terms = [torch.kron(p.diag() - p.outer(p), x.outer(x)) for p, x in zip(shares, inputs, strict=True)]
    expected = torch.linalg.eigvalsh(sum(terms) / 8).max()
    assert largest_curvature(model, inputs, labels) == pytest.approx(float(expected), rel=1e-3)


def test_curvature_passes_through_attention():
    class Attention(nn.Linear):
        def forward(self, tokens):
            tokens = super().forward(tokens)
            return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).mean((1, 2))

    assert largest_curvature(Attention(8, 8), torch.randn(4, 2, 5, 8), torch.arange(4)) > 0


def test_gradient_statistics(regression):
    model, inputs, labels, shares = regression
    gradients = ((shares - torch.eye(4)[labels])[:, :, None] * inputs[:, None]).flatten(1)
    found = sample_gradients(model, inputs, labels, held=8)
    assert found.noise == pytest.approx(math.sqrt((gradients - gradients.mean(0)).square().sum(1).mean()))
    assert found.largest_norm == pytest.approx(float(gradients.norm(dim=1).max()))
    assert found.largest_loss == pytest.approx(-math.log(shares[range(8), labels].min()))
    assert sample_gradients(model, inputs[:1], labels[:1], held=1).noise == 0


def test_a_step_beyond_the_theory_is_told(tmp_path, caplog):
    run = write_run(tmp_path, learning_rate=50, samples_per_client=6)
    constants = json.loads(invoke(advise, "--from-run", run, "--json").stdout)["constants"]
    assert constants["c"] == 0.99 and "do not cover" in caplog.text
    (run / "config.toml").write_text((run / "config.toml").read_text().replace("rate = 50.0", "rate = 0.0005"))
    smaller = estimate_constants(run)
    assert smaller.smoothness == constants["smoothness"] and smaller.c == pytest.approx(0.0005 * smaller.smoothness)


def test_kept_models_count_for_all_but_the_lipschitz_constant(tmp_path):
    run = write_run(tmp_path, {2: []}, samples_per_client=6)
    before, model = estimate_constants(run), load_model(run)
    model.head.weight.data *= -3
    save_model(model, kept_model_file(run, 2))
    after = estimate_constants(run)
    assert after.loss_ceiling > before.loss_ceiling and after.noise > before.noise
    assert after.lipschitz == before.lipschitz

    model.head.weight.data[0] = math.nan
    save_model(model, kept_model_file(run, 2))
    with pytest.raises(InputError, match="diverged"):
        estimate_constants(run)
