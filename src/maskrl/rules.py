"""Built-in constraints between the parts of an action, such as "no token twice".

Pass one as `rule=`, or a list that may also hold functions of your own.

A `part` is named by its key, its position, or both joined by dots: "unit", 0, "words.3". It may be
left out where only one part of the action fits.
"""

from maskrl.spec.rules import Automaton, Batched, Bounds, EndToken, NoRepeat, OnlyIf, Table

__all__ = ["Automaton", "Batched", "Bounds", "EndToken", "NoRepeat", "OnlyIf", "Table"]
