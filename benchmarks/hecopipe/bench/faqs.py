"""Made-up FAQs of any length, whose answers a model cannot guess."""

from __future__ import annotations

import random
from itertools import product

_THINGS = (
    "ladder", "kettle", "projector", "telescope", "wheelbarrow", "printer", "tent", "drill",
    "piano", "canoe", "microscope", "lawnmower", "generator", "camera", "freezer", "loom",
    "trailer", "compressor", "kiln", "router", "anvil", "scanner", "heater", "trolley", "lathe",
    "easel", "toboggan", "amplifier", "hammock", "barometer",
)  # fmt: skip
_OWNERS = "club", "school"
_ROOMS = "attic", "cellar", "garage", "porch", "library", "boathouse", "laundry", "gallery"
_SPOTS = "door", "window", "stairs", "sink", "bench", "radiator"
_DAYS = "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"
_COLOURS = "red", "teal", "ochre", "violet", "grey", "lime", "navy", "pink", "white", "brown"
_TEAMS = "garden", "kitchen", "stage", "science", "sports", "music", "repair", "night"


def made_up_faq(rows: int) -> list[tuple[str, str]]:
    """Return up to 300 questions and their answers. Many questions differ in a single word."""
    draw, pairs = random.Random(0), []
    for owner, thing in product(_OWNERS, _THINGS):
        name, pick = f"the {owner}'s {thing}", draw.choice
        pairs += [
            (f"Where is {name} kept?", f"In the {pick(_ROOMS)}, by the {pick(_SPOTS)}."),
            (f"When is {name} checked?", f"Every {pick(_DAYS)} at {draw.randint(7, 11)}."),
            (f"What colour is {name}?", f"It is {pick(_COLOURS)}, with a {pick(_COLOURS)} label."),
            (f"Who looks after {name}?", f"The {pick(_TEAMS)} team does."),
            (f"What is the number of {name}?", f"Its number is {draw.randint(100, 999)}."),
        ]
    return draw.sample(pairs, rows)
