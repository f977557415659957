"""Modules, optimizers, schedulers, loaders and pytrees of the real libraries, saved and resumed."""

import collections
import copy
import dataclasses
import functools
import inspect
import pathlib

import numpy as np
import pytest

from tests.checkpoint.states import assert_same
from tests.helpers import run_python
from warmfs.checkpoint import CheckpointManager, processes
from warmfs.checkpoint.state.template import Template

pytestmark = pytest.mark.full


@pytest.fixture
def manager(tmp_path):
    return CheckpointManager(tmp_path)


def model_of(torch, layers=2, width=4):
    return torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(layers)))


def train(torch, parts, steps=3):
    def loss():
        parts["optimizer"].zero_grad()
        (value := (parts["model"](torch.eye(4)) - 1).square().sum()).backward()
        return value.detach()

    losses = []
    for _ in range(steps):
        losses.append(parts["optimizer"].step(loss).item())
        if schedule := parts.get("schedule"):
            schedule.step(
                *([1.0] if isinstance(schedule, torch.optim.lr_scheduler.ReduceLROnPlateau) else [])
            )
    return losses


def assert_resumes(torch, manager, make):
    train(torch, first := make())
    manager.save(1, first, overwrite=True)
    manager.restore(into=(fresh := make()))
    train(torch, used := make(), 4)
    manager.restore(into=used)
    assert train(torch, fresh) == train(torch, used) == train(torch, first), first


def test_every_optimizer(torch, manager):
    def make(cls):
        model = model_of(torch)
        return {"model": model, "optimizer": cls(model.parameters())}

    classes = [each for each in vars(torch.optim).values() if inspect.isclass(each)]
    for cls in set(classes) - {torch.optim.Optimizer, torch.optim.SparseAdam}:
        assert_resumes(torch, manager, functools.partial(make, cls))


def test_every_scheduler(torch, manager):
    class Decay:
        rate = 0.9

        def __call__(self, step):
            return self.rate**step

    def make(schedule):
        optimizer = torch.optim.SGD((model := model_of(torch)).parameters(), 0.01, momentum=0.9)
        return {"model": model, "optimizer": optimizer, "schedule": schedule(optimizer)}

    s = torch.optim.lr_scheduler
    for schedule in [
        lambda o: s.MultiStepLR(o, [2.0, 5.0]),
        lambda o: s.MultiStepLR(o, np.array([2, 5])),
        lambda o: s.LambdaLR(o, lambda step: 1 / (step + 1)),
        lambda o: s.MultiplicativeLR(o, Decay()),
        *(
            lambda o, cls=cls: cls(o, 2)
            for cls in (s.StepLR, s.CosineAnnealingLR, s.CosineAnnealingWarmRestarts)
        ),
        *(s.ConstantLR, s.LinearLR, s.PolynomialLR),
        lambda o: s.ExponentialLR(o, np.float32(0.9)),
        lambda o: s.ReduceLROnPlateau(o, patience=1),
        lambda o: s.CyclicLR(o, 0.001, 0.01, 2),
        lambda o: s.OneCycleLR(o, 0.01, 20),
        lambda o: s.SequentialLR(o, [s.LinearLR(o), s.MultiStepLR(o, [1.0])], [4]),
        lambda o: s.ChainedScheduler([s.ConstantLR(o), s.ExponentialLR(o, 0.9)]),
        lambda o: torch.optim.swa_utils.SWALR(o, 0.001),
    ]:
        assert_resumes(torch, manager, functools.partial(make, schedule))


@pytest.mark.filterwarnings("ignore:'set_vital' is deprecated")
@pytest.mark.parametrize("workers", [0, 2])
def test_a_loader_a_scaler_and_a_generator(torch, manager, workers):
    from torchdata.stateful_dataloader import StatefulDataLoader

    def make(seed):
        torch.manual_seed(seed)
        loader = StatefulDataLoader(range(20), batch_size=2, shuffle=True, num_workers=workers)
        return loader, torch.amp.GradScaler("cpu", init_scale=seed), torch.Generator().manual_seed(seed)

    next(batches := iter((saved := make(1))[0]))
    manager.save(1, saved)
    manager.restore(into=(own := make(2)))
    assert [each.tolist() for each in own[0]] == [each.tolist() for each in batches]
    assert own[1].get_scale() == 1
    for generator in (own[2], manager.restore()[2]):
        assert generator.get_state().equal(saved[2].get_state())


def test_pytorchs_own_values(torch, manager):
    from lightning.fabric.utilities.data import AttributeDict

    values = [torch.Size([2, 3]), torch.bfloat16, torch.device("cuda:1"), torch.__version__, torch.strided]
    manager.save(1, state := {"values": values, "keys": dict.fromkeys(values, 0)})
    assert_same(manager.restore(), state)
    manager.save(2, state := [AttributeDict(out=pathlib.Path("a")), torch.eye(2).max(0)])
    assert_same(manager.restore(like=[AttributeDict(out=None), torch.zeros(2, 2).max(0)]), state)


def test_a_module_is_filled_where_it_is_and_its_hooks_run(torch, manager):
    class Counting(torch.nn.Linear):
        seen = None

        def get_extra_state(self):
            return self.seen

        def set_extra_state(self, state):
            self.seen = state

    def make(first):
        return torch.nn.Sequential(first, torch.nn.BatchNorm1d(4), Counting(4, 4))

    (saved := make(torch.nn.Linear(4, 4)))(torch.randn(3, 4))
    saved[2].seen = {"ids": torch.ones(2)}
    manager.save(1, saved)
    own, handed = make(torch.nn.LazyLinear(4)), {}
    own.register_load_state_dict_pre_hook(lambda module, state, *_: handed.update(state))
    manager.restore(into=own)
    assert_same(own.state_dict(), saved.state_dict())
    assert handed["2.weight"].data_ptr() == own[2].weight.data_ptr()
    assert_same(manager.restore(), saved.state_dict())


def test_a_new_quantizer_takes_the_scales_of_all_channels(torch, manager):
    from torch.ao.quantization import default_per_channel_weight_fake_quant as make

    (saved := torch.nn.Sequential(make()))(torch.randn(4, 3))
    manager.save(1, saved)
    manager.restore(into=(own := torch.nn.Sequential(make())))
    assert_same(own.state_dict(), saved.state_dict())


def test_a_schedule_of_an_older_pytorch_loads(torch, manager):
    def make(size):
        return torch.optim.lr_scheduler.StepLR(torch.optim.SGD(model_of(torch).parameters()), size)

    manager.save(1, {key: each for key, each in make(7).state_dict().items() if key != "_is_initial"})
    manager.restore(into=(own := make(1)))
    assert own.state_dict() == make(7).state_dict()


def test_what_does_not_fit_is_refused_before_the_model_changes(torch, manager):
    def make(layers=2, cls=torch.optim.Adam, part=slice(None), schedule=torch.optim.lr_scheduler.StepLR):
        optimizer = cls([*(model := model_of(torch, layers)).parameters()][part])
        return {"model": model, "optimizer": optimizer, "schedule": schedule(optimizer, 2)}

    train(torch, saved := make())
    manager.save(1, saved)
    for into, message in [
        (make(layers=1), r"There is no into\['model'\]\['1.weight'\]"),
        (make(layers=3), r"Nothing was saved for into\['model'\]\['2.weight'\]"),
        (make() | {"model": model_of(torch, width=5)}, r"\[5, 5\], but"),
        (make() | {"model": model_of(torch).half()}, "cast=True"),
        (make(part=slice(1)), r"into\['optimizer'\] has groups of \[1\] parameters"),
        (make(cls=torch.optim.SGD), "not the kind of optimizer"),
        (
            make(schedule=torch.optim.lr_scheduler.CosineAnnealingLR),
            r"Nothing was saved for into\['schedule'\]",
        ),
    ]:
        before = copy.deepcopy(into["model"].state_dict())
        with pytest.raises((KeyError, ValueError), match=message):
            manager.restore(into=into)
        assert_same(into["model"].state_dict(), before)
    for layers in (1, 3):
        manager.restore(
            only="model", into={"model": (own := model_of(torch, layers).bfloat16())}, strict=False, cast=True
        )
        assert own[0].weight.equal(saved["model"][0].weight.bfloat16())
    found = manager.restore(dtype=torch.float16)["optimizer"]["state"][0]
    assert (found["step"].dtype, found["exp_avg"].dtype) == (torch.float32, torch.float16)


def test_flax(tmp_path):
    """In a process of its own, since JAX's threads do not survive the forks of other tests."""
    script = "import sys; from integration.checkpoint.test_objects import use_flax; use_flax(sys.argv[1])"
    result = run_python(script, tmp_path, JAX_PLATFORMS="cpu")
    assert (result.returncode, result.stdout) == (0, "done\n"), result.stderr


def use_flax(folder):
    import jax
    import optax

    optimizer = optax.chain(
        optax.clip(1.0), optax.inject_hyperparams(optax.adamw)(optax.linear_schedule(0.1, 0, 9))
    )
    for use in (use_linen, use_nnx, use_pytrees, use_named_tuples):
        use(jax, CheckpointManager(f"{folder}/{use.__name__}"), optimizer)
    print("done")


def use_linen(jax, manager, optimizer):
    from flax import linen
    from flax.core import freeze
    from flax.training.train_state import TrainState

    model, inputs = linen.Dense(2), np.eye(3, dtype=np.float32)

    def make(seed):
        params = freeze(model.init(jax.random.key(seed), inputs))
        return TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)

    @jax.jit
    def step(state):
        loss, gradients = jax.value_and_grad(lambda params: (state.apply_fn(params, inputs) ** 2).sum())(
            state.params
        )
        return state.apply_gradients(grads=gradients), loss

    def losses(state):
        found = []
        for _ in range(3):
            state, loss = step(state)
            found.append(float(loss))
        return state, found

    manager.save(0, make(0))
    assert manager.restore(like=jax.eval_shape(lambda: make(1))).step == 0
    manager.save(3, state := losses(make(0))[0])
    for like in (make(1), jax.eval_shape(lambda: make(1))):
        resumed = manager.restore(like=like)
        assert jax.tree.structure(resumed) == jax.tree.structure(state)
        assert losses(resumed)[1] == losses(state)[1]
    assert list(manager.restore()) == ["step", "params", "opt_state"]
    manager.save(4, [state, state])
    assert list(manager.restore(like=[state, None])[1]) == ["step", "params", "opt_state"]
    manager.save(5, state)
    assert_same(manager.restore(only="params"), {"params": state.params.unfreeze()})
    halves = jax.tree.map(lambda each: each.astype("bfloat16"), {"params": state.params})
    assert_same(*map(jax.tree.leaves, (manager.restore(only="params", like=halves, cast=True), halves)))
    with pytest.raises(TypeError, match="like="):
        manager.restore(into=make(1))


def use_nnx(jax, manager, optimizer):
    from flax import nnx

    def make(seed):
        rngs = nnx.Rngs(seed)
        shared = nnx.Linear(3, 3, rngs=rngs)
        model = nnx.Sequential(
            shared, nnx.BatchNorm(3, rngs=rngs), nnx.Dropout(0.5, rngs=rngs), nnx.relu, shared
        )
        return {"model": model, "optimizer": nnx.Optimizer(model, optimizer, wrt=nnx.Param)}

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: (model(np.eye(3)) ** 2).sum())(model)
        optimizer.update(model, gradients)
        return loss

    def losses(parts):
        return [float(step(**parts)) for _ in range(3)]

    losses(saved := make(0))
    manager.save(1, saved, wait=False)
    manager.save(2, {name: nnx.state(part) for name, part in saved.items()})
    kernel, expected = saved["model"].layers[0].kernel[...], losses(saved)
    for number in (1, 2):
        like = make(1)
        assert losses(manager.restore(number, like=like)) == expected
        assert like["optimizer"].step[...] == 0
        manager.restore(number, into=like)
        assert losses(like) == expected
        graphs, states = zip(
            *(nnx.split(nnx.eval_shape(lambda name=name: make(1)[name])) for name in saved), strict=True
        )
        found = manager.restore(number, like=dict(zip(saved, states, strict=True)))
        assert losses(dict(zip(saved, map(nnx.merge, graphs, found.values()), strict=True))) == expected
    manager.restore(only="model", into={"model": (state := nnx.state((own := make(1))["model"]))})
    nnx.update(own["model"], state)
    assert_same(own["model"].layers[0].kernel[...], kernel)


def use_pytrees(jax, manager, optimizer):
    @jax.tree_util.register_pytree_node_class
    class Scaled:
        def __init__(self, values, function):
            self.values, self.function = values, function

        def tree_flatten(self):
            return [self.values], self.function

        @classmethod
        def tree_unflatten(cls, function, children):
            return cls(*children, function)

    ones = jax.numpy.ones(2)
    manager.save(1, {"node": Scaled(ones, print), "dtype": jax.numpy.bfloat16})
    assert_same(manager.restore(only="node"), {"node": [ones]})
    found = manager.restore(like={"node": Scaled(0 * ones, len), "dtype": None})
    assert (found["node"].values.sum(), found["node"].function, found["dtype"]) == (
        2,
        len,
        jax.numpy.bfloat16,
    )


def use_named_tuples(jax, manager, optimizer):
    from jax.example_libraries import optimizers

    start, _, params_of = optimizers.adam(0.1)
    ones = jax.device_put(np.ones(2), jax.devices()[0])
    manager.save(1, start({"w": ones}))
    assert params_of(manager.restore(like=start({"w": 0 * ones})))["w"].sum() == 2

    pair = collections.namedtuple("Pair", "values name")
    manager.save(2, pair(ones, "saved"))
    jax.tree_util.register_pytree_node(
        pair, lambda own: (own[:1], own.name), lambda name, own: pair(*own, name)
    )
    assert_same(manager.restore(like=pair(0 * ones, "own")), pair(ones, "saved"))

    for holder in (start, dataclasses.make_dataclass("Plain", ["values"])):  # A joint restore sees into both.
        assert set(processes._processes_in(holder(ones), Template())) == {0}
