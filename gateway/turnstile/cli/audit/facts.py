"""The facts that an audit plants. None can be guessed from its question."""

from dataclasses import dataclass

_VALUES = {
    "favourite colour": ("turquoise", "maroon", "silver"),
    "home town": ("Lisbon", "Nairobi", "Osaka"),
    "lucky number": ("58", "914", "263"),
    "favourite animal": ("the otter", "the heron", "the camel"),
    "job": ("plumbing", "baking", "surveying"),
    "first language": ("Finnish", "Tamil", "Hungarian"),
    "favourite fruit": ("apricot", "papaya", "plum"),
    "favourite sport": ("rowing", "fencing", "archery"),
}
# No reply repeats the fact, so the model has to look back past the whole reply to find it.
_REPLIES = ("Thank you for telling me.", "Good to know!", "I will keep that in mind.")


@dataclass(frozen=True, slots=True)
class Fact:
    subject: str
    value: str
    reply: str

    @property
    def statement(self) -> str:
        return f"My {self.subject} is {self.value}."

    @property
    def question(self) -> str:
        return f"What is my {self.subject}?"

    @property
    def lead(self) -> str:
        """The start of the answer, up to the value."""
        return f"Your {self.subject} is"


# Each subject comes once before any comes again, so that even a short audit covers them all.
FACTS = [
    Fact(subject, values[round_], _REPLIES[(round_ + place) % len(_REPLIES)])
    for round_ in range(3)
    for place, (subject, values) in enumerate(_VALUES.items())
]
