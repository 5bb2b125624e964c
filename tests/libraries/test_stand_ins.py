"""Small classes with the interfaces of Keras and DeepSpeed. `make libraries` runs the real ones."""

import sys

import pytest
from running import diagnose, line_of


@pytest.fixture(autouse=True)
def forget_the_libraries():
    yield
    for name in ("keras", "keras.layers", "deepspeed.runtime.engine"):
        sys.modules.pop(name, None)


def test_keras_layers_go_by_their_own_names(command):
    source = """
        import sys, types
        class Layer(nn.Module):
            def __init__(self, name, *layers):
                super().__init__()
                self.name, self._layers = name, list(layers)
                self.register_parameter(f"net/{name}/bias", nn.Parameter(torch.ones(4)))
            def forward(self, x):
                x = x + next(self.parameters())
                return self._layers[0](x) if self._layers else x.log()
        sys.modules["keras"] = sys.modules["keras.layers"] = types.SimpleNamespace(Layer=Layer)
        model = Layer("net", Layer("dense"))
        optimizer = torch.optim.SGD([*model.parameters(), *model._layers[0].parameters()], 0.01)
        for step in range(4):
            (model(torch.rand(4) - 9 * (step == 2)) ** 0.5).nansum().backward()
            optimizer.step()
    """
    fault = diagnose(source, command).fault
    assert (fault.origin.step, fault.origin.layer) == (2, "dense")
    assert "gradient of net/dense/bias" in fault.harmed


def test_deepspeed_takes_the_gradients_and_skips_until_its_scale_is_down(command):
    source = """
        import sys, types
        class DeepSpeedEngine(nn.Module):
            def __init__(self, module):
                super().__init__()
                self.module, self.skipped_steps, self.taken = module, 0, {}
                self.inner = torch.optim.SGD(module.parameters(), 0.01)
                self.optimizer = types.SimpleNamespace(loss_scale=8.0)
                for weight in module.parameters():
                    weight.register_post_accumulate_grad_hook(self.take)
            def take(self, weight):
                assert weight not in self.taken, "a second backward pass"
                self.taken[weight], weight.grad = weight.grad, None
            def forward(self, x):
                return self.module(x)
            def step(self):
                taken, self.taken = self.taken, {}
                if all(gradient.isfinite().all() for gradient in taken.values()):
                    for weight, gradient in taken.items():
                        weight.grad = gradient / self.optimizer.loss_scale
                    self.inner.step()
                    self.inner.zero_grad()
                else:
                    self.skipped_steps += 1
                    self.optimizer.loss_scale = max(self.optimizer.loss_scale / 2, 1)
        sys.modules["deepspeed.runtime.engine"] = types.SimpleNamespace(DeepSpeedEngine=DeepSpeedEngine)
        engine = DeepSpeedEngine(nn.Linear(4, 1))
        for step in range(30):
            loss = (engine(torch.rand(8, 4)).square().mean() * (step < 3)).sqrt()
            (loss * engine.optimizer.loss_scale).backward()
            engine.step()
    """
    fault = diagnose(source, command).fault
    assert (fault.origin.step, fault.origin.line) == (3, line_of(".sqrt()"))
