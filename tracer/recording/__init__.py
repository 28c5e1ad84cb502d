"""The data model of a recorded run. Nothing here imports torch until a tensor is asked for."""

from .recording import Recording, decode_stack, decode_type
from .rows import (
    Carry,
    Operand,
    OperatorCall,
    Phase,
    Port,
    Scope,
    Site,
    Statistics,
    Step,
    TensorType,
    Value,
    Within,
)
from .run import Ending, Output, Run, Verdict
from .tables import (
    NONE,
    Binding,
    Column,
    Event,
    OperandFlag,
    Role,
    ScopeFlag,
    ScopeKind,
    StepFlag,
    ValueFlag,
    rows_of,
)

__all__ = [
    "NONE", "Binding", "Carry", "Column", "Ending", "Event", "Operand", "OperandFlag",
    "OperatorCall", "Output", "Phase", "Port", "Recording", "Role", "Run", "Scope", "ScopeFlag",
    "ScopeKind", "Site", "Statistics", "Step", "StepFlag", "TensorType", "Value", "ValueFlag",
    "Verdict", "Within", "decode_stack", "decode_type", "rows_of",
]  # fmt: skip
