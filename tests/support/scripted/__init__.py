"""The one fake engine of the Python tests. engine.py has it, and each other file adds the routes of a kind of engine.

A test that needs an odd engine gives one of these `pages` or `faults`, or overrides a route in a subclass.
"""

from .engine import ScriptedEngine
from .sglang import EagerSglang, Sglang
from .vllm import ArealVllm, PrimeVllm, Vllm

__all__ = ["ArealVllm", "EagerSglang", "PrimeVllm", "ScriptedEngine", "Sglang", "Vllm"]
