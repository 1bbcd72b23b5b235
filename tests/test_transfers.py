"""The verifier's rules for transfers, on a small plan into which each test plants one fault."""

import pytest
import torch

from lowtide.graph.intrinsics import CUT, Loop, LoopResult
from lowtide.graph.ir import Graph, Op, Value, call
from lowtide.graph.simplify import without_dead_code
from lowtide.graph.transfers import WAIT_IN
from lowtide.graph.validate import InvalidGraphError, validate_alone
from lowtide.passes.host.moves import move_in, move_out

aten = torch.ops.aten

HOME = Value("home", (8,), (1,), torch.float32)
OLD, NEW, OTHER = (HOME.like(name=name, device=torch.device("cuda")) for name in ("old", "new", "other"))
START_IN, END_IN = move_in(HOME, OLD)
UPDATE = call(aten.mul.Tensor, OLD, 2, result=NEW)
START_OUT, END_OUT = move_out(NEW, HOME, HOME.like(name="filled"))
FETCH, STORE = [START_IN, END_IN, UPDATE], [START_OUT, END_OUT]


def plan(*ops):
    return Graph((HOME, OTHER), ops, ())


def read(value):
    return call(aten.sin.default, value, result=value.like())


def write(value):
    return call(aten.zero_.default, value, result=value.like())


def through_a_view(touch, value):
    view = call(aten.alias.default, value, result=value.like())
    return view, touch(view.result)


def loop_over(value):
    loop = Loop(Graph((value.like(), value.like()), (), ()), 8, 4, (0,), (LoopResult(dim=0, over=0),))
    return call(loop, value, result=value.like())


def on_host(wait):
    return wait.but(kwargs={"on_host": True})


FAULTS = {
    "a read of what is arriving": ([START_IN, read(START_IN.result), END_IN], "touches the target"),
    "a read through a view": ([START_IN, *through_a_view(read, START_IN.result), END_IN], "touches the target"),
    "a write to what is arriving": ([START_IN, write(START_IN.result), END_IN], "touches the target"),
    "a write to a home that is being fetched": ([START_IN, write(HOME), END_IN], "overwrites the source"),
    "a read of a home that is being filled": ([*FETCH, START_OUT, read(START_OUT.result), END_OUT], "touches the"),
    "a fetch of a home that is being filled": ([*FETCH, START_OUT, *move_in(HOME, OLD.like()), END_OUT], "touches"),
    "a write to what is leaving": ([*FETCH, START_OUT, write(NEW), END_OUT], "overwrites the source"),
    "a write through a view": ([*FETCH, START_OUT, *through_a_view(write, NEW), END_OUT], "overwrites the source"),
    "a loop's result over what is leaving": ([*FETCH, START_OUT, loop_over(NEW), END_OUT], "overwrites the source"),
    "a source that is freed": ([*FETCH, START_OUT, END_OUT.but(args=(START_OUT.result, OTHER))], "may be freed"),
    "a dropped wait for a fetch": ([START_IN], "nothing waits"),
    "a dropped wait for a store": ([*FETCH, START_OUT], "nothing waits"),
    "a dropped start": ([END_OUT.but(args=(HOME, OTHER))], "not under way"),
    "a second wait": ([*FETCH, END_IN.but(results=(OLD.like(),))], "not under way"),
    "the other direction's wait": ([*FETCH, START_OUT, END_OUT.but(target=WAIT_IN)], "not under way"),
    "a transfer across the cut": ([START_IN, Op(CUT, (), {}, ()), END_IN], "forward ends"),
    "a read by the host, which has not waited": ([*FETCH, *STORE, read(END_OUT.result)], "runs on the host"),
    "a write by the host, which has not waited": ([*FETCH, write(HOME)], "runs on the host"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_rejected(name):
    ops, message = FAULTS[name]
    with pytest.raises(InvalidGraphError, match=message):
        validate_alone(plan(*ops))


def test_a_fault_inside_a_loop_is_rejected():
    loop = Loop(plan(START_IN), 8, 4, (None,), (LoopResult(),))
    with pytest.raises(InvalidGraphError, match="nothing waits"):
        validate_alone(plan(call(loop, HOME, result=NEW)))


def test_sources_may_be_read_on_the_way_and_anything_may_follow_the_right_wait():
    validate_alone(plan(START_IN, read(HOME), END_IN, UPDATE, START_OUT, read(NEW), END_OUT, write(NEW)))
    validate_alone(plan(*FETCH, START_OUT, on_host(END_OUT), read(END_OUT.result)))
    validate_alone(plan(START_IN, on_host(END_IN), write(HOME)))


def test_the_wait_for_a_store_is_not_dead_code():
    assert without_dead_code(plan(*FETCH, *STORE)).ops == (*FETCH, *STORE)
