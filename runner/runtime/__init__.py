"""Runs a program's methods on arrays: natively, or with the executorch wheel's own bindings."""

from runner.runtime.choice import check_choice, open_runtime, prefers_native, refuse_other_backends
from runner.runtime.interface import Runtime, widen
from runner.runtime.machine import default_threads
from runner.runtime.native import instruction_set, peak_products, read_bandwidth, report_crashes

__all__ = [
    "Runtime",
    "check_choice",
    "default_threads",
    "instruction_set",
    "open_runtime",
    "peak_products",
    "prefers_native",
    "read_bandwidth",
    "refuse_other_backends",
    "report_crashes",
    "widen",
]
