"""Gives each output memory of its own, so that a store into one cannot change another value.

                                    %1 = copy(%0)
                                    %2 = copy(%0)
return %0, %0                       return %1, %2
"""

import dataclasses

from maxjax._ir.building import Builder
from maxjax._ir.program import Program
from maxjax._kit.moving import copy


def copy_outputs(program: Program) -> Program:
    """Ends with a copy of each output, so that none is also an input, a buffer or another output.

    XLA drops the copies that it does not need.
    """
    builder = Builder(program)
    outputs = tuple(builder.call(copy, value)[0] for value in program.outputs)
    return dataclasses.replace(program, nodes=(*program.nodes, *builder.nodes), outputs=outputs)
