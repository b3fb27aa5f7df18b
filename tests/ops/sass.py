"""Reading the order of a kernel's loads from its SASS."""

import re

_INSTRUCTION = re.compile(r"/\*[0-9a-f]{4}\*/\s+(?:@!?U?P\d\s+)?([A-Z0-9_.]+)([^;]*);")


def late_loads(sass):
    """How many global loads come after the first use of a loaded value, at which the thread waits for memory."""
    loaded, waited, late = set(), False, 0
    for opcode, operands in _INSTRUCTION.findall(sass):
        registers = [int(number) for number in re.findall(r"\bR(\d+)", operands)]
        if opcode.startswith("LDG"):
            loaded.update(range(registers[0], registers[0] + (4 if ".128" in opcode else 1)))
            late += waited
        elif loaded.intersection(registers[1:] if re.match(r"\s*R\d", operands) else registers):  # the sources
            waited = True
    assert waited
    return late
