"""Ordering LLVM's passes to make a program small: a stateful reward, and masked actions."""

import collections
import functools
import re

import numpy as np
import torch
from gymnasium import spaces
from llvmlite import binding as llvm

from examples.passes.programs import program
from slipring.mdp import BaselineImprovement, ComponentEnv, Context, FieldPath, MdpComponent
from slipring.mdp.functions import identity

# Without NewGVN, which fails an assertion of its own on some of these programs.
PASSES = (
    "sroa",
    "instruction_combine",
    "simplify_cfg",
    "sccp",
    "ipsccp",
    "reassociate",
    "jump_threading",
    "dead_store_elimination",
    "dead_code_elimination",
    "aggressive_dce",
    "global_dead_code_eliminate",
    "dead_arg_elimination",
    "always_inliner",
    "loop_deletion",
    "loop_rotate",
    "lcssa",
    "break_critical_edges",
    "register_to_memory",
)
OPCODES = (
    "alloca",
    "load",
    "store",
    "br",
    "phi",
    "icmp",
    "call",
    "select",
    "ret",
    "add",
    "mul",
    "xor",
)
STEPS = 6
TRAINING_PROGRAMS = 2000

_INSTRUCTION = re.compile(r"^  (?:%\S+ = )?(?:tail )?([a-z]+)", re.MULTILINE)


@functools.cache
def _machine():
    llvm.initialize_native_target()
    return llvm.Target.from_default_triple().create_target_machine()


def _optimise(module, name=None):
    """Run one pass, or else LLVM's -O2 without the unrolling and vectorising that grow code."""
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_unrolling = tuning.loop_vectorization = tuning.slp_vectorization = False
    with llvm.create_pass_builder(_machine(), tuning) as builder:
        manager = llvm.create_new_module_pass_manager() if name else builder.getModulePassManager()
        if name:
            getattr(manager, f"add_{name}_pass")()
        manager.run(module, builder)
        manager.close()


@functools.cache
def baseline_size(number):
    module = llvm.parse_assembly(program(number), llvm.create_context())
    _optimise(module)
    return len(_INSTRUCTION.findall(str(module)))


class Code(Context):
    programs = FieldPath()
    size = FieldPath()
    first_size = FieldPath()
    opcodes = FieldPath()
    # How often each pass has run, and which have run since the code last changed.
    runs = FieldPath()
    spent = FieldPath()

    @FieldPath.lazy
    def baseline(self):
        """The dear one. Only a reset onto another program asks for it."""
        return torch.tensor([baseline_size(number) for number in self.programs.tolist()])


class Compilers:
    device = "cpu"
    action_space = spaces.Discrete(len(PASSES))

    def __init__(self, num_envs, programs):
        self.num_envs, self._programs = num_envs, programs
        self._modules, self._texts = [None] * num_envs, [""] * num_envs
        # A context may hold numpy arrays as well as tensors.
        self.benchmark = np.zeros(num_envs, np.int64)
        self.context = Code(
            programs=self.benchmark,
            size=np.zeros(num_envs),
            first_size=np.zeros(num_envs),
            opcodes=np.zeros((num_envs, len(OPCODES))),
            runs=np.zeros((num_envs, len(PASSES))),
            spent=np.zeros((num_envs, len(PASSES)), bool),
        )

    def seed(self, seed):
        self._random = np.random.default_rng(seed)

    def reset(self, mask):
        for row in np.flatnonzero(mask.numpy()):
            self.benchmark[row] = number = int(self._random.integers(*self._programs))
            self._modules[row] = llvm.parse_assembly(program(number), llvm.create_context())
            self._measure(row)
            self.context.first_size[row] = self.context.size[row]
            self.context.runs[row] = self.context.spent[row] = 0

    def step(self, actions):
        for row, action in enumerate(actions.tolist()):
            _optimise(self._modules[row], PASSES[action])
            if self._measure(row):
                self.context.spent[row] = False
            self.context.spent[row, action] = True
            self.context.runs[row, action] += 1

    def _measure(self, row):
        """Returns whether the code has changed."""
        before, self._texts[row] = self._texts[row], str(self._modules[row])
        counts = collections.Counter(_INSTRUCTION.findall(self._texts[row]))
        self.context.size[row] = counts.total()
        self.context.opcodes[row] = [counts[opcode] for opcode in OPCODES]
        return before != self._texts[row]


def profile(opcodes, size, first_size):
    """Each opcode's share of the code, and how much of the code is left."""
    return torch.cat([4 * opcodes / size[:, None], (size / first_size)[:, None]], 1)


def history(runs):
    return torch.cat([runs, runs.sum(1, keepdim=True) / STEPS], 1)


def worth_trying(spent):
    return ~spent


def out_of_steps(runs):
    return runs.sum(1) >= STEPS


def make(num_envs, programs=(0, TRAINING_PROGRAMS)):
    """Episodes draw from the programs numbered in this range."""
    sizes = {"opcodes": Code.opcodes, "size": Code.size, "first_size": Code.first_size}
    return ComponentEnv(
        Compilers(num_envs, programs),
        observations={
            "profile": MdpComponent(profile, sizes),
            "history": MdpComponent(history, {"runs": Code.runs}),
        },
        infos={"action_mask": MdpComponent(worth_trying, {"spent": Code.spent})},
        rewards={"shrink": BaselineImprovement(Code.size, Code.baseline)},
        # The observation shows the steps taken, so the end is a true one and not a time limit.
        terminations={"out_of_steps": MdpComponent(out_of_steps, {"runs": Code.runs})},
        evaluations={"instructions": MdpComponent(identity, {"x": Code.size})},
    )
