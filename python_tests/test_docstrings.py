"""help() documents each public argument, shape and result, and its examples run."""

import dataclasses
import doctest
import inspect
import re

import pytest
import torch

import tailrl_kernels as tk
from tailrl_kernels import distributed, evaluation, lm, objectives, reference
from tailrl_kernels.integrations import lists, skyrl, slime, verl

MODULES = [tk, distributed, evaluation, lm, objectives, reference, lists, skyrl, slime, verl]
PUBLIC = {
    f"{module.__name__}.{name}": value
    for module in MODULES
    for name in module.__all__
    if callable(value := getattr(module, name))
}


def section(text, *titles):
    found = re.search(rf"^(?:{'|'.join(titles)}):\n((?:    .*\n?)+)", text, re.MULTILINE)
    return found[1] if found else ""


def check_documented(thing):
    text = inspect.getdoc(thing)
    assert "{shared}" not in text
    entries = re.findall(
        r"^    (\S.*?): (.*(?:\n {8}.*)*)", section(text, "Args", "Attributes"), re.MULTILINE
    )
    described = {name: entry for names, entry in entries for name in names.split(", ")}
    is_class = inspect.isclass(thing)
    is_record = hasattr(thing, "_fields") or dataclasses.is_dataclass(thing)
    signature = inspect.signature(thing.__init__ if is_class and not is_record else thing)
    for name, parameter in signature.parameters.items():
        if name != "self" and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        ):
            assert name in described
            if re.search(r"torch.Tensor(?!\])", str(parameter.annotation)):
                assert re.search(r"``\[|shape|scalar", described[name]), name
    assert is_class or signature.return_annotation is None or section(text, "Returns")


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_shapes_and_results_are_documented(name):
    check_documented(thing := PUBLIC[name])
    if thing in (tk.RetentionSampler, evaluation.Preview):
        for key, method in vars(thing).items():
            if inspect.isfunction(method) and not key.startswith("_"):
                check_documented(method)


@pytest.mark.parametrize("name", [name for name in distributed.__all__ if name != "advantage"])
def test_distributed_functions_show_the_options_that_they_pass_on(name):
    arguments = section(getattr(distributed, name).__doc__, "Args")
    for option in [*inspect.signature(getattr(tk, name)).parameters, "process_group"]:
        assert f"    {option}: " in arguments


def test_examples():
    scope = {"torch": torch, **vars(tk), **vars(evaluation), **vars(lm), **vars(lists)}
    runner, parser = doctest.DocTestRunner(), doctest.DocTestParser()
    for name, thing in (PUBLIC | {"objectives": objectives}).items():
        example = parser.get_doctest(inspect.getdoc(thing), scope, name, None, None)
        runner.run(example)
        if inspect.isfunction(thing) and name.count(".") == 1:
            assert example.examples, name
    assert runner.failures == 0
