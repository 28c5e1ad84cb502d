"""Answers about real models, against hooks, `retain_grad` and `saved_tensors_hooks`."""

import pytest
import torch

from gradwalk.tracer import query
from gradwalk.tracer.query import ParameterState
from support.models import MODELS, STEPS, observed, recorded

pytestmark = pytest.mark.parametrize("name", MODELS)


def assert_same(found, expected):
    assert (found is None) == (expected is None)
    if expected is not None:
        torch.testing.assert_close(found, expected.detach(), rtol=1e-5, atol=1e-7)


def test_a_modules_path_finds_its_result_and_gradient(name):
    # Under a reentrant checkpoint the first run has no gradient to retain.
    for number, seen in enumerate(observed("gpt2" if "reentrant" in name else name)):
        for path, results in seen.results.items():
            found = recorded(name).find_all(path or "model", training_step=number)
            calls = [one for one in found if path or one.shape == results[0].shape]
            assert len(calls) == len(results), path
            for one, result in zip(calls, results, strict=True):
                assert_same(one.tensor(), result)
                assert_same(one.grad(), result.grad if result.requires_grad else None)


def test_a_parameter_is_the_value_that_its_training_step_read(name):
    for number, seen in enumerate(observed(name)):
        for key, weight in seen.weights.items():
            found = recorded(name).find(key, training_step=number)
            assert_same(found.tensor(), weight)
            assert_same(found.grad(), seen.gradients[key])
            assert recorded(name).find(f"model.{key}", training_step=number).value == found.value
    assert recorded(name).find(key) == found
    assert len(recorded(name).find_all(key)) == STEPS


def test_parameters_have_their_states_gradients_and_updates(name):
    recording = recorded(name)
    for training, seen in zip(query.training_steps(recording), observed(name), strict=True):
        parameters = query.parameters(recording, training.pass_)
        by_name = {query.value_name(recording, p.value): p for p in parameters}
        assert by_name.keys() - {"x"} == seen.weights.keys()
        for key, gradient in seen.gradients.items():
            parameter = by_name[key]
            if gradient is None:
                assert (parameter.state, parameter.gradient) == (ParameterState.FROZEN, None)
                continue
            assert parameter.state == ParameterState.TRAINED
            assert parameter.gradient.norm(recording) == pytest.approx(gradient.norm(), rel=1e-4)
            moved = query.distance_moved(recording, parameter)
            assert moved == pytest.approx(seen.moved[key].item(), rel=1e-4)


def test_saved_bytes_are_those_that_autograd_packs(name):
    recording = recorded(name)
    for training, seen in zip(query.training_steps(recording), observed(name), strict=True):
        steps = training.first, training.stop
        assert query.saved_bytes(recording, 0, steps) == seen.saved["all"]
        for module in query.modules(recording):
            calls = [c for c in module.calls if steps[0] <= recording.scope(c).first < steps[1]]
            sizes = [query.saved_bytes(recording, call) for call in calls]
            assert sizes == seen.saved["" if module.path == "model" else module.path], module.path
            for call, size in zip(calls, sizes, strict=True):
                for part in query.saved_parts(recording, call, None, 99)[0]:
                    assert part.size <= size
                    assert part.scope == -1 or part.size == query.saved_bytes(recording, part.scope)
