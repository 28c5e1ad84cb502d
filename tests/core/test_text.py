"""The forward, joint and backward graph of each operator. `EXPECTTEST_ACCEPT=1` rewrites them."""

import torch
from expecttest import assert_expected_inline

from gradwalk import core
from support.control_flow import graphs

X, XS = torch.ones(2), torch.ones(3, 2)


def test_cond():
    def gate(pred, x, w):
        return core.cond(pred, lambda x: x * w, lambda x: x.exp(), (x,))

    assert_expected_inline(
        graphs(gate, torch.tensor(True), X, X),
        """\
def gate(pred: bool[], x: f32[2], w: f32[2]):
    def true_fn(x: f32[2], w: f32[2]):
        t0: f32[2] = mul(x, w)
        return t0
    def false_fn(x: f32[2], w: f32[2]):
        t1: f32[2] = exp(x)
        return t1
    t2: f32[2] = cond(pred, true_fn, false_fn, captures=[x, w])
    return t2

def joint(pred: bool[], x: f32[2], w: f32[2], d_t2: f32[2]):
    def true_fn(x: f32[2], w: f32[2]):
        t0: f32[2] = mul(x, w)
        frame = pack()
        return t0, frame
    def false_fn(x: f32[2], w: f32[2]):
        t1: f32[2] = exp(x)
        frame = pack(t1)
        return t1, frame
    t2, frame = cond(pred, true_fn, false_fn, captures=[x, w])
    def reverse(d_t2: f32[2], pred: bool[], x: f32[2], w: f32[2], frame):
        def d_true_fn(d_t2: f32[2], x: f32[2], w: f32[2], frame):
            # backward of t0 = mul
            d_w: f32[2] = mul(d_t2, x)
            d_x: f32[2] = mul(d_t2, w)
            return d_x, d_w
        def d_false_fn(d_t2: f32[2], x: f32[2], w: f32[2], frame):
            t1: f32[2] = unpack(frame)
            # backward of t1 = exp
            d_x: f32[2] = mul(d_t2, t1)
            return d_x, None
        d_x, d_w = cond(pred, d_true_fn, d_false_fn, captures=[d_t2, x, w, frame])
        return d_x, d_w
    d_x, d_w = call(reverse, d_t2, pred, x, w, frame)
    return t2, d_x, d_w

def df(d_t2: f32[2], d_frame, pred: bool[], x: f32[2], w: f32[2], frame):
    def d_true_fn(d_t2: f32[2], x: f32[2], w: f32[2], frame, d_frame):
        # backward of t0 = mul
        d_w: f32[2] = mul(d_t2, x)
        d_x: f32[2] = mul(d_t2, w)
        return d_x, d_w
    def d_false_fn(d_t2: f32[2], x: f32[2], w: f32[2], frame, d_frame):
        t1: f32[2] = unpack(frame)
        d_t1: f32[2] = unpack(d_frame)
        d_t1_2: f32[2] = accumulate(d_t2, d_t1)
        # backward of t1 = exp
        d_x: f32[2] = mul(d_t1_2, t1)
        return d_x, None
    d_x, d_w = cond(pred, d_true_fn, d_false_fn, captures=[d_t2, x, w, frame, d_frame])
    return d_x, d_w""",
    )


def test_switch():
    def pick(index, x):
        return core.switch(index, [torch.neg, torch.exp], (x,))

    assert_expected_inline(
        graphs(pick, torch.tensor(0), X),
        """\
def pick(index: i64[], x: f32[2]):
    def neg(x: f32[2]):
        t0: f32[2] = neg(x)
        return t0
    def exp(x: f32[2]):
        t1: f32[2] = exp(x)
        return t1
    t2: f32[2] = switch(index, neg, exp, captures=[x])
    return t2

def joint(index: i64[], x: f32[2], d_t2: f32[2]):
    def neg(x: f32[2]):
        t0: f32[2] = neg(x)
        frame = pack()
        return t0, frame
    def exp(x: f32[2]):
        t1: f32[2] = exp(x)
        frame = pack(t1)
        return t1, frame
    t2, frame = switch(index, neg, exp, captures=[x])
    def reverse(d_t2: f32[2], index: i64[], frame):
        def d_neg(d_t2: f32[2], frame):
            # backward of t0 = neg
            d_x: f32[2] = neg(d_t2)
            return d_x
        def d_exp(d_t2: f32[2], frame):
            t1: f32[2] = unpack(frame)
            # backward of t1 = exp
            d_x: f32[2] = mul(d_t2, t1)
            return d_x
        d_x: f32[2] = switch(index, d_neg, d_exp, captures=[d_t2, frame])
        return d_x
    d_x: f32[2] = call(reverse, d_t2, index, frame)
    return t2, d_x

def df(d_t2: f32[2], d_frame, index: i64[], frame):
    def d_neg(d_t2: f32[2], frame, d_frame):
        # backward of t0 = neg
        d_x: f32[2] = neg(d_t2)
        return d_x
    def d_exp(d_t2: f32[2], frame, d_frame):
        t1: f32[2] = unpack(frame)
        d_t1: f32[2] = unpack(d_frame)
        d_t1_2: f32[2] = accumulate(d_t2, d_t1)
        # backward of t1 = exp
        d_x: f32[2] = mul(d_t1_2, t1)
        return d_x
    d_x: f32[2] = switch(index, d_neg, d_exp, captures=[d_t2, frame, d_frame])
    return d_x""",
    )


def test_map():
    def scale(xs, w):
        return core.map(lambda x: x * w, xs)

    assert_expected_inline(
        graphs(scale, XS, X),
        """\
def scale(xs: f32[3, 2], w: f32[2]):
    def body(x: f32[2], w: f32[2]):
        t0: f32[2] = mul(x, w)
        return t0
    t1: f32[3, 2] = map(body, xs=[xs], captures=[w])
    return t1

def joint(xs: f32[3, 2], w: f32[2], d_t1: f32[3, 2]):
    def body(x: f32[2], w: f32[2]):
        t0: f32[2] = mul(x, w)
        frame = pack(x)
        return t0, frame
    t1, stack = map(body, xs=[xs], captures=[w])
    def reverse(d_t1: f32[3, 2], stack, w: f32[2]):
        def d_body(d_t0: f32[2], frame, w: f32[2]):
            x: f32[2] = unpack(frame)
            # backward of t0 = mul
            d_w: f32[2] = mul(d_t0, x)
            d_x: f32[2] = mul(d_t0, w)
            return d_w, d_x
        d_w, d_xs = map(d_body, xs=[d_t1, stack], captures=[w], summed=1)
        return d_xs, d_w
    d_xs, d_w = call(reverse, d_t1, stack, w)
    return t1, d_xs, d_w

def df(d_t1: f32[3, 2], d_stack, w: f32[2], stack):
    def d_body(d_t0: f32[2], frame, d_frame, w: f32[2]):
        x: f32[2] = unpack(frame)
        d_x: f32[2] = unpack(d_frame)
        # backward of t0 = mul
        d_w: f32[2] = mul(d_t0, x)
        d_x_2: f32[2] = mul(d_t0, w)
        d_x_3: f32[2] = accumulate(d_x, d_x_2)
        return d_w, d_x_3
    d_w, d_xs = map(d_body, xs=[d_t1, stack, d_stack], captures=[w], summed=1)
    return d_xs, d_w""",
    )
