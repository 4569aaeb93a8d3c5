"""`torch.optim`'s L-BFGS, with the strong Wolfe search, and its Rprop."""

import contextlib
import itertools
import math
import os

import torch

from benchmarks import workloads
from benchmarks.contestants import Contestant, Outcome

# torch drops curvature pairs whose yᵀs is below an absolute 1e-10, which would halt
# it long before a loss of 1e-8. Scaling the loss up avoids that.
_SCALE = 2.0**30


class _Reached(Exception):
    """Leaves `LBFGS.step`, which has no callback."""


class LBFGS(Contestant):
    packages = ("torch",)
    variants = (1, os.cpu_count())

    def __init__(self, workload, size=None, history=None):
        self.workload = workloads.make(workload, size)
        self.history = history or self.workload.history
        self.data = [torch.tensor(array) for array in self.workload.data]
        self.rewind()

    def use(self, variant):
        torch.set_num_threads(variant)

    def rewind(self):
        self.weights = [torch.tensor(w).requires_grad_() for w in self.workload.weights]

    def network(self, x):
        *hidden, kernel, bias = self.weights
        for w, b in zip(hidden[::2], hidden[1::2], strict=True):
            x = torch.addmm(b, x, w).tanh()
        return torch.addmm(bias, x, kernel)

    def loss(self):
        if self.workload.name == "big":
            return 0.5 * torch.dot(self.data[0], self.weights[0].square())
        if self.workload.name == "fit":
            return torch.nn.functional.mse_loss(
                self.network(self.data[0]), self.data[1]
            )
        x, t = (column.detach().requires_grad_() for column in self.data)
        u = t * (1 - x * x) * self.network(torch.hstack([x, t])) - torch.sin(
            math.pi * x
        )
        u_x, u_t = torch.autograd.grad(u.sum(), [x, t], create_graph=True)
        (u_xx,) = torch.autograd.grad(u_x.sum(), x, create_graph=True)
        return (u_t + u * u_x - workloads.VISCOSITY * u_xx).square().mean()

    def initial_loss(self):
        return self.loss().item()

    def run(self, iterations, watch=None):
        optimizer = torch.optim.LBFGS(
            self.weights,
            max_iter=iterations,
            max_eval=25 * iterations,
            tolerance_grad=0,
            tolerance_change=0,
            history_size=self.history,
            line_search_fn="strong_wolfe",
        )
        lowest = math.inf

        def closure():
            nonlocal lowest
            optimizer.zero_grad()
            loss = self.loss() * _SCALE
            loss.backward(inputs=self.weights)
            lowest = min(lowest, loss.item() / _SCALE)
            if watch and watch(lowest):
                raise _Reached
            return loss.detach()

        with contextlib.suppress(_Reached):
            optimizer.step(closure)
        state = optimizer.state[self.weights[0]]
        return Outcome(state["n_iter"], state["func_evals"], lowest)


class Rprop(Contestant):
    """The "update" workload. Its "loss" is a checksum of the weights."""

    packages = ("torch",)
    variants = ("for-loop", "foreach")

    def __init__(self):
        sets = [list(map(torch.tensor, s)) for s in workloads.update_gradients()]
        self.gradients = itertools.cycle(sets)
        self.weights = [torch.zeros_like(gradient) for gradient in sets[0]]
        self.optimizer = torch.optim.Rprop(self.weights, 1e-3, step_sizes=(1e-7, 50))

    def use(self, variant):
        self.optimizer.param_groups[0]["foreach"] = variant == "foreach"

    def run(self, iterations, watch=None):
        for gradients in itertools.islice(self.gradients, iterations):
            for weight, gradient in zip(self.weights, gradients, strict=True):
                weight.grad = gradient
            self.optimizer.step()
        return Outcome(iterations, loss=self.weights[-1].abs().sum().item())
