"""The graphs of the operators with several iterations. `EXPECTTEST_ACCEPT=1` rewrites them."""

# ruff: noqa: E501

import torch
from expecttest import assert_expected_inline

from gradwalk import core
from support.control_flow import graphs, text

X, XS = torch.ones(2), torch.ones(3, 2)


def rnn(h0, xs, w):
    def step(h, x):
        h = torch.tanh(h * w + x)
        return h, h

    return core.scan(step, h0, xs)


def test_scan():
    assert_expected_inline(
        graphs(rnn, X, XS, X),
        """\
def rnn(h0: f32[2], xs: f32[3, 2], w: f32[2]):
    def step(h: f32[2], x: f32[2], w: f32[2]):
        t0: f32[2] = mul(h, w)
        t1: f32[2] = add(t0, x)
        t2: f32[2] = tanh(t1)
        return t2, t2
    t3, t4 = scan(step, carries=[h0], xs=[xs], captures=[w])
    return t3, t4

def joint(h0: f32[2], xs: f32[3, 2], w: f32[2], d_t3: f32[2], d_t4: f32[3, 2]):
    def step(h: f32[2], x: f32[2], w: f32[2]):
        t0: f32[2] = mul(h, w)
        t1: f32[2] = add(t0, x)
        t2: f32[2] = tanh(t1)
        frame = pack(h, t2)
        return t2, t2, frame
    t3, t4, stack = scan(step, carries=[h0], xs=[xs], captures=[w])
    def reverse(d_t3: f32[2], d_t4: f32[3, 2], stack, w: f32[2]):
        def d_body(d_t2: f32[2], d_w: f32[2], d_t2_2: f32[2], frame, w: f32[2]):
            h, t2 = unpack(frame)
            d_t2_3: f32[2] = accumulate(d_t2, d_t2_2)
            # backward of t2 = tanh
            d_t1: f32[2] = tanh_backward(d_t2_3, t2)
            # backward of t1 = add
            d_t0 = d_t1
            d_x = d_t1
            # backward of t0 = mul
            d_w_2: f32[2] = mul(d_t0, h)
            d_h: f32[2] = mul(d_t0, w)
            d_w_3: f32[2] = accumulate(d_w, d_w_2)
            return d_h, d_w_3, d_x
        d_h0, d_w, d_xs = scan(d_body, carries=[d_t3, None], xs=[d_t4, stack], captures=[w], reverse=True)
        return d_h0, d_xs, d_w
    d_h0, d_xs, d_w = call(reverse, d_t3, d_t4, stack, w)
    return t3, t4, d_h0, d_xs, d_w

def df(d_t3: f32[2], d_t4: f32[3, 2], d_stack, w: f32[2], stack):
    def d_body(d_t2: f32[2], d_w: f32[2], d_t2_2: f32[2], frame, d_frame, w: f32[2]):
        h, t2 = unpack(frame)
        d_h, d_t2_3 = unpack(d_frame)
        d_t2_4: f32[2] = accumulate(d_t2, d_t2_2)
        d_t2_5: f32[2] = accumulate(d_t2_4, d_t2_3)
        # backward of t2 = tanh
        d_t1: f32[2] = tanh_backward(d_t2_5, t2)
        # backward of t1 = add
        d_t0 = d_t1
        d_x = d_t1
        # backward of t0 = mul
        d_w_2: f32[2] = mul(d_t0, h)
        d_h_2: f32[2] = mul(d_t0, w)
        d_h_3: f32[2] = accumulate(d_h, d_h_2)
        d_w_3: f32[2] = accumulate(d_w, d_w_2)
        return d_h_3, d_w_3, d_x
    d_h0, d_w, d_xs = scan(d_body, carries=[d_t3, None], xs=[d_t4, stack, d_stack], captures=[w], reverse=True)
    return d_h0, d_xs, d_w""",
    )


def test_scan_recomputed():
    gradient = core.differentiate(core.trace(rnn, X, XS, X), wrt=2, residuals="recompute")
    assert_expected_inline(
        text(gradient.f, gradient.df),
        """\
def f(h0: f32[2], xs: f32[3, 2], w: f32[2]):
    def step(h: f32[2], x: f32[2], w: f32[2]):
        t0: f32[2] = mul(h, w)
        t1: f32[2] = add(t0, x)
        t2: f32[2] = tanh(t1)
        frame = pack(h, x)
        return t2, t2, frame
    t3, t4, stack = scan(step, carries=[h0], xs=[xs], captures=[w])
    return t3, t4, stack

def df(d_t3: f32[2], d_t4: f32[3, 2], d_stack, w: f32[2], stack):
    def d_body(d_t2: f32[2], d_w: f32[2], d_t2_2: f32[2], frame, d_frame, w: f32[2]):
        h, x = unpack(frame)
        d_h, d_x = unpack(d_frame)
        t0: f32[2] = mul(h, w)
        t1: f32[2] = add(t0, x)
        t2: f32[2] = tanh(t1)
        d_t2_3: f32[2] = accumulate(d_t2, d_t2_2)
        # backward of t2 = tanh
        d_t1: f32[2] = tanh_backward(d_t2_3, t2)
        # backward of t1 = add
        d_t0 = d_t1
        # backward of t0 = mul
        d_w_2: f32[2] = mul(d_t0, h)
        d_h_2: f32[2] = mul(d_t0, w)
        d_h_3: f32[2] = accumulate(d_h, d_h_2)
        d_w_3: f32[2] = accumulate(d_w, d_w_2)
        return d_h_3, d_w_3
    d_h0, d_w = scan(d_body, carries=[d_t3, None], xs=[d_t4, stack, d_stack], captures=[w], reverse=True)
    return d_w""",
    )


def test_while_loop():
    def power(n, x, w):
        return core.while_loop(lambda n, h: n > 0, lambda n, h: (n - 1, h * w), (n, x))[1]

    assert_expected_inline(
        graphs(power, torch.tensor(3), X, X),
        """\
def power(n: i64[], x: f32[2], w: f32[2]):
    def test(n_2: i64[], h: f32[2], w: f32[2]):
        t0: bool[] = gt(n_2, 0)
        return t0
    def body(n_2: i64[], h: f32[2], w: f32[2]):
        t1: i64[] = sub(n_2, 1)
        t2: f32[2] = mul(h, w)
        return t1, t2
    t3, t4 = while_loop(test, body, carries=[n, x], captures=[w])
    return t4

def joint(n: i64[], x: f32[2], w: f32[2], d_t4: f32[2]):
    stack = new_stack()
    def test(n_2: i64[], h: f32[2], stack, w: f32[2]):
        t0: bool[] = gt(n_2, 0)
        return t0
    def body(n_2: i64[], h: f32[2], stack, w: f32[2]):
        t1: i64[] = sub(n_2, 1)
        t2: f32[2] = mul(h, w)
        frame = pack(h)
        stack_2 = push(stack, frame)
        return t1, t2, stack_2
    t3, t4, stack_2 = while_loop(test, body, carries=[n, x, stack], captures=[w])
    def reverse(d_t4: f32[2], stack_2, w: f32[2]):
        stack = copy_stack(stack_2)
        def d_test(d_t2: f32[2], d_w: f32[2], stack, w: f32[2]):
            go_on: bool = not_empty(stack)
            return go_on
        def d_body(d_t2: f32[2], d_w: f32[2], stack, w: f32[2]):
            stack_2, frame = pop(stack)
            h: f32[2] = unpack(frame)
            # backward of t2 = mul
            d_w_2: f32[2] = mul(d_t2, h)
            d_h: f32[2] = mul(d_t2, w)
            d_w_3: f32[2] = accumulate(d_w, d_w_2)
            return d_h, d_w_3, stack_2
        d_x, d_w, stack_3 = while_loop(d_test, d_body, carries=[d_t4, None, stack], captures=[w])
        return d_x, d_w
    d_x, d_w = call(reverse, d_t4, stack_2, w)
    return t4, d_x, d_w

def df(d_t4: f32[2], d_stack, w: f32[2], stack):
    stack_2 = copy_stack(stack)
    d_stack_2 = copy_stack(d_stack)
    def d_test(d_t2: f32[2], d_w: f32[2], stack, d_stack, w: f32[2]):
        go_on: bool = not_empty(stack)
        return go_on
    def d_body(d_t2: f32[2], d_w: f32[2], stack, d_stack, w: f32[2]):
        stack_2, frame = pop(stack)
        d_stack_2, d_frame = pop(d_stack)
        h: f32[2] = unpack(frame)
        d_h: f32[2] = unpack(d_frame)
        # backward of t2 = mul
        d_w_2: f32[2] = mul(d_t2, h)
        d_h_2: f32[2] = mul(d_t2, w)
        d_h_3: f32[2] = accumulate(d_h, d_h_2)
        d_w_3: f32[2] = accumulate(d_w, d_w_2)
        return d_h_3, d_w_3, stack_2, d_stack_2
    d_x, d_w, stack_3, d_stack_3 = while_loop(d_test, d_body, carries=[d_t4, None, stack_2, d_stack_2], captures=[w])
    return d_x, d_w""",
    )


def test_associative_scan():
    def sums(xs):
        return core.associative_scan(torch.add, xs, 0)

    assert_expected_inline(
        graphs(sums, X),
        """\
def sums(xs: f32[2]):
    def levels(xs: f32[2]):
        def up(xs: f32[2]):
            t0: f32[1] = slice(xs, 0, 0, -1, 2)
            t1: f32[1] = slice(xs, 0, 1, end, 2)
            t2: f32[1] = add(t0, t1)
            return t2
        t3: f32[1] = level(up, captures=[xs])
        def down(xs: f32[2], t3: f32[1]):
            t4: f32[1] = slice(xs, 0, 0, 1)
            t5: f32[1, 2] = stack([t4, t3], 1)
            t6: f32[2] = view(t5, [2])
            return t6
        t7: f32[2] = level(down, captures=[xs, t3])
        return t7
    t8: f32[2] = associative_scan(levels, captures=[xs])
    return t8

def joint(xs: f32[2], d_t8: f32[2]):
    def levels(xs: f32[2]):
        def up(xs: f32[2]):
            t0: f32[1] = slice(xs, 0, 0, -1, 2)
            t1: f32[1] = slice(xs, 0, 1, end, 2)
            t2: f32[1] = add(t0, t1)
            frame = pack()
            return t2, frame
        t3, frame = level(up, captures=[xs])
        def down(xs: f32[2], t3: f32[1]):
            t4: f32[1] = slice(xs, 0, 0, 1)
            t5: f32[1, 2] = stack([t4, t3], 1)
            t6: f32[2] = view(t5, [2])
            frame = pack()
            return t6, frame
        t7, frame_2 = level(down, captures=[xs, t3])
        frame_3 = pack(frame, frame_2)
        return t7, frame_3
    t8, frame = associative_scan(levels, captures=[xs])
    def reverse(d_t8: f32[2]):
        def d_levels(d_t8: f32[2]):
            def d_down(d_t7: f32[2]):
                # backward of t6 = view
                d_t5: f32[1, 2] = view(d_t7, [1, 2])
                # backward of t5 = stack
                d_t4: f32[1] = select(d_t5, 1, 0)
                d_t3: f32[1] = select(d_t5, 1, 1)
                # backward of t4 = slice
                d_xs: f32[2] = slice_backward(d_t4, [2], 0, 0, 1, 1)
                return d_xs, d_t3
            d_xs, d_t3 = level(d_down, captures=[d_t8])
            def d_up(d_t3: f32[1]):
                # backward of t2 = add
                d_t0 = d_t3
                d_t1 = d_t3
                # backward of t1 = slice
                d_xs: f32[2] = slice_backward(d_t1, [2], 0, 1, end, 2)
                # backward of t0 = slice
                d_xs_2: f32[2] = slice_backward(d_t0, [2], 0, 0, -1, 2)
                d_xs_3: f32[2] = accumulate(d_xs, d_xs_2)
                return d_xs_3
            d_xs_2: f32[2] = level(d_up, captures=[d_t3])
            d_xs_3: f32[2] = accumulate(d_xs, d_xs_2)
            return d_xs_3
        d_xs: f32[2] = associative_scan(d_levels, captures=[d_t8])
        return d_xs
    d_xs: f32[2] = call(reverse, d_t8)
    return t8, d_xs

def df(d_t8: f32[2], d_frame, frame):
    def d_levels(d_t8: f32[2]):
        def d_down(d_t7: f32[2]):
            # backward of t6 = view
            d_t5: f32[1, 2] = view(d_t7, [1, 2])
            # backward of t5 = stack
            d_t4: f32[1] = select(d_t5, 1, 0)
            d_t3: f32[1] = select(d_t5, 1, 1)
            # backward of t4 = slice
            d_xs: f32[2] = slice_backward(d_t4, [2], 0, 0, 1, 1)
            return d_xs, d_t3
        d_xs, d_t3 = level(d_down, captures=[d_t8])
        def d_up(d_t3: f32[1]):
            # backward of t2 = add
            d_t0 = d_t3
            d_t1 = d_t3
            # backward of t1 = slice
            d_xs: f32[2] = slice_backward(d_t1, [2], 0, 1, end, 2)
            # backward of t0 = slice
            d_xs_2: f32[2] = slice_backward(d_t0, [2], 0, 0, -1, 2)
            d_xs_3: f32[2] = accumulate(d_xs, d_xs_2)
            return d_xs_3
        d_xs_2: f32[2] = level(d_up, captures=[d_t3])
        d_xs_3: f32[2] = accumulate(d_xs, d_xs_2)
        return d_xs_3
    d_xs: f32[2] = associative_scan(d_levels, captures=[d_t8])
    return d_xs""",
    )
