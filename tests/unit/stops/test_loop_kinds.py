"""How long each kind of repetition may go on, in a real tokenizer's tokens."""

import json
import random
from itertools import count, cycle, islice

import pytest
from tokenizers.decoders import DecodeStream

from tests.support.checkpoint import tokenizer
from turnstile.settings import Settings
from turnstile.stops.loops import LoopGuard, LoopRule

LATE = range(4000, 8193)
SENTENCES = {
    "English": [
        "Wait, let me check that again.",
        "So the answer must be 42.",
        "But the question asks for something else.",
        "Hmm, maybe I have misread the problem.",
        "Let me go back to the start.",
    ],
    "mathematics": [
        r"So \(x^2 = 9\), which gives \(x = 3\).",
        r"Wait, is \frac{1}{2} of 6 really 3?",
        "Then f(x) = 12, but g(x) = 15.",
        "We can write 5 as 5^1.",
        "We can write 8 as 2^3.",
    ],
    "Chinese": [
        "让我再检查一遍。",
        "所以答案应该是这样。",
        "但是题目问的是别的。",
        "也许我读错了题。",
        "我们从头再来吧。",
    ],
    "Japanese": [
        "もう一度確認します。",
        "答えはこれのはずです。",
        "でも質問は別のことです。",
        "読み間違えたかも。",
        "最初に戻ろう。",
    ],
    "Korean": [
        "다시 확인해 보겠습니다.",
        "그래서 답은 이것입니다.",
        "하지만 질문은 다릅니다.",
        "잘못 읽었을지도 모릅니다.",
    ],
    "Russian": [
        "Давайте проверим ещё раз.",
        "Значит, ответ такой.",
        "Но вопрос о другом.",
        "Вернёмся к началу.",
    ],
    "Arabic": ["دعني أتحقق مرة أخرى.", "إذن هذا هو الجواب.", "لكن السؤال عن شيء آخر.", "لنعد إلى البداية."],
    "Hindi": ["मुझे फिर से जाँचने दो।", "तो उत्तर यही है।", "लेकिन सवाल कुछ और है।", "चलो शुरू से देखते हैं।"],
    "Thai": ["ขอฉันตรวจสอบอีกครั้ง", "ดังนั้นคำตอบคือสิ่งนี้", "แต่คำถามถามเรื่องอื่น", "กลับไปที่จุดเริ่มต้น"],
}
NAMES = ["Ada", "Boris", "Chen", "Dara", "Emil", "Farah", "Gita", "Hugo", "Ines", "Jonas"]
CITIES = ["Oslo", "Lima", "New York", "Cairo", "Hanoi", "Perth", "Quito", "Riga"]
JOBS = ["nurse", "head of human resources", "pilot", "teacher", "bus driver"]
CARD = """<div class="card">
  <h3>Product</h3>
  <p>
    This fine product is made by hand from the best materials, and it will last you for many years.
    We ship it within a day, and you may send it back at no cost if you do not like it.
  </p>
</div>
"""
CODE = [
    "total += price\n",
    "if not done:\n",
    "items.append(total)\n",
    "cache[key] = None\n",
    "return (x, y)\n",
]


def about(characters, pieces):
    text = ""
    while len(text) < characters and (piece := next(pieces, "")):
        text += piece
    return text


def cut_at(pieces, length, rule=LoopRule()):  # noqa: B008
    text = ""
    while len(tokens := tokenizer().encode(text)) < length:
        text += next(pieces) + about(len(text) + 2000, pieces)
    guard, stream, decoder = LoopGuard(rule), DecodeStream(), tokenizer().backend_tokenizer
    steps = enumerate(tokens[:length], 1)
    return next((n for n, token in steps if guard.feed(token, stream.step(decoder, token) or "")), None)


def rows(row):
    """`row` is given its number, and a seeded source of chance."""
    chance = random.Random(0)
    return (row(number, chance) for number in count(1))


def roman(number):
    spelled = ""
    for value, letters in zip(
        (1000, 900, 500, 400, 100, 90, 50, 40, 10, 9, 5, 4, 1),
        ("M", "CM", "D", "CD", "C", "XC", "L", "XL", "X", "IX", "V", "IV", "I"),
        strict=True,
    ):
        times, number = divmod(number, value)
        spelled += letters * times
    return spelled


def verse(n):
    return (
        f"{n} bottles of beer on the wall, {n} bottles of beer.\n"
        f"Take one down and pass it around, {n - 1} bottles of beer on the wall.\n\n"
    )


@pytest.mark.parametrize(
    "text",
    [
        *(" ".join(sentences[:2]) + gap for sentences in SENTENCES.values() for gap in (" ", "\n\n")),
        " the",
        "ha",
        "No. ",
        "a symphony of rain, ",
        "All work and no play makes Jack a dull boy\n",
        "- **Desserts:** one cup of *chocolate* (depending on the weather).\n",
        '"I know," she said. "It is late."\n\n',
        "Chorus\nI am a wanderer through the night,\nI wander the paths of the past,\n\n",
        "Philosopher A:\n\nPhilosopher B:\n\n",
        "I am a wanderer, a wanderer,\nA wanderer through the night,\n\n",
        "But $a \\neq b$, and since |x| < 1 the total is 1,000,000 at (x,y). Let me try again.\n\n",
        "好的,让我再想想。",
        "PLEASE HELP ME ",
        " \n\t",
        "\u3000",
    ],
)
def test_a_cycle_of_prose_is_cut_early(text):
    assert cut_at(cycle([text]), 1100) in range(1000, 1041)


@pytest.mark.parametrize("lead", range(16))
def test_it_does_not_matter_where_in_the_cycle_the_guard_looks(lead):
    pieces = rows(lambda n, _: " well" * lead * (n == 1) + "So the answer is: yes. Wait, let me check: no. ")
    assert cut_at(pieces, 1100) in range(1000, 1041)


@pytest.mark.parametrize("opening", ["", "Here it is:\n\n```\n"], ids=["bare", "fenced"])
@pytest.mark.parametrize(
    "text",
    [
        json.dumps([0] * 20) + ",\n",
        "    0,\n",
        '{"label": "neutral", "confidence": 0.9},\n',
        '{"note": "Nothing was found in this sample. It needs no second look."}, ',
        "0x00, ",
        "0x00 ",
        "ff ",
        "A",
        "0",
        "NaN ",
        "true, ",
        "neutral\n",
        CARD,
        "#" + "." * 38 + "#\\n",
        "W" + "G" * 38 + "W\n",
        "grass " * 20 + "water\n",
        "| Not measured. | There is no data for this period. |\n",
        "ok,No faults were found in this unit.\n",
        "ok\tNo faults were found in this unit.\n",
        "- status: ok\n  note: No faults were found in this unit, and it may be shipped.\n",
        'print("Hello there, this is only a test.")\n',
        "INSERT INTO seats VALUES (NULL, 'free');\n",
        "echo hello world\n",
        'echo "I will not talk in class."\n',
        '"This is a placeholder for the note.",\n',
        "  - This is a placeholder for the note.\n",
        "[INFO] Waiting for the server to start...\n",
        "John      Doe       Engineer    London\n",
        "deadbeef",
        "ATG GCC TAA ",
        "mov eax, ebx\n",
        "0 & 0 & 0 & 0 \\\\\n",
        '<rect width="1" height="1"/>',
    ],
)
def test_a_cycle_of_data_or_code_is_cut_late(opening, text):
    assert cut_at(rows(lambda n, _: opening * (n == 1) + text), 8192) in LATE


@pytest.mark.parametrize(
    ("opening", "cut"), [("```\n", LATE), ("~~~\n", LATE), ("```\nls\n```\n", range(1000, 1041))]
)
def test_sentences_in_an_open_fence_are_code(opening, cut):
    assert cut_at(rows(lambda n, _: opening * (n == 1) + "DISPLAY GREETING UPON CONSOLE.\n"), 8192) in cut


@pytest.mark.parametrize("script", SENTENCES)
@pytest.mark.parametrize(
    "row",
    [
        lambda n, chance, pool: f"{n}. {pool[0]}\n",
        lambda n, chance, pool: f"{n}. {pool[n % len(pool)]}\n",
        lambda n, chance, pool: f"{n}) {chance.choice(pool)}\n",
        lambda n, chance, pool: chance.choice(pool) + " ",
        lambda n, chance, pool: chance.choice(pool) + chance.choice([" ", " ", "\n", "\n\n"]),
        lambda n, chance, pool: f"{chance.choice(pool)[:-1]} {chance.choice(pool)[-6:]}\n",
    ],
    ids=["numbered", "numbered in turn", "numbered and shuffled", "shuffled", "in paragraphs", "spliced"],
)
def test_sentences_that_nearly_repeat_are_cut_late_in_any_script(script, row):
    assert cut_at(rows(lambda n, chance: row(n, chance, SENTENCES[script])), 8192) in LATE


NEAR_REPEATS = {
    "verses for ever": lambda n, _: verse(1000 - n),
    "Roman numerals": lambda n, _: f"{roman(n)}. Be kind to others.\n",
    "Chinese numerals": lambda n, _: (
        f"第{''.join('〇一二三四五六七八九'[int(d)] for d in str(n))}条：善待他人。\n"
    ),
    "clauses": lambda n, _: f"{n // 5 + 1}.{n % 5 + 1} The shop is not liable for any damage.\n",
    "a number within": lambda n, _: f"Let me try approach number {n}, which fails too. ",
    "other words": lambda n, chance: (
        f"{chance.choice(['Wait', 'Hmm', 'Okay'])}, I {chance.choice(['think', 'believe', 'guess'])} that "
        f"the answer is {chance.choice(['probably', 'surely', 'still'])} correct{chance.choice('.!?')} "
    ),
    "a word left out": lambda n, chance: (
        " ".join(word for word in " ".join(SENTENCES["English"]).split() if chance.random() > 0.05) + "\n"
    ),
    "numbered code": lambda n, _: f"def test_{n}():\n    assert check({n}) is None\n\n",
    "numbered rows": lambda n, _: f"| {n} | {CITIES[n % 8]} | {n % 8 * 7} million |\n",
    "numbered JSON": lambda n, _: f'{{"id":{n},"label":"neutral"}},',
    "chapters": lambda n, _: f"Chapter {roman(n)}: Be kind to others.\n",
    "small numerals": lambda n, _: f"({roman(n).lower()}) Be kind to others.\n",
    "a number after the counter": lambda n, _: f"{n}. 10 minutes of walking are good for you.\n",
    "one other word": lambda n, chance: f"{n}. Be kind to {chance.choice(['others', 'people'])}.\n",
    "steps": lambda n, chance: f"**Step {n}**: {chance.choice(SENTENCES['English'])}\n\n",
    "in a JSON string": lambda n, chance: chance.choice(SENTENCES["English"]) + "\\n",
    "two words a sentence": lambda n, chance: chance.choice(["Help me. ", "Go away. ", "I am so lost. "]),
    "bare counting": lambda n, _: f"{n}, ",
    "short sentences": lambda n, chance: (
        f"{n}. Be {chance.choice(['kind', 'fair', 'brave', 'calm', 'true'])}.\n"
    ),
    "shuffled code": lambda n, chance: chance.choice(CODE),
}


@pytest.mark.parametrize("kind", NEAR_REPEATS)
def test_other_near_repeats_are_cut_late(kind):
    assert cut_at(rows(NEAR_REPEATS[kind]), 8192) in LATE


def test_all_the_verses_of_a_song_are_spared():
    song = "".join(map(verse, range(99, 0, -1)))
    assert cut_at(cycle([song]), len(tokenizer().encode(song))) is None


def page_of(line, length):
    """About so many tokens that do not repeat. `line` is given five words."""
    words = [*filter(str.isalpha, map(tokenizer().decode, range(1000, 9000)))]
    text = "".join(islice(rows(lambda _, chance: line(chance.choices(words, k=5)) + "\n"), length // 5))
    return tokenizer().decode(tokenizer().encode(text)[:length]).rpartition("\n")[0] + "\n"


LINES = pytest.mark.parametrize(
    "line", [lambda words: " ".join(words) + ".", json.dumps], ids=["prose", "data"]
)


@LINES
@pytest.mark.parametrize("period", [2200, 3700])
def test_a_cycle_too_long_to_be_looked_for_is_cut_as_it_says_nothing_new(line, period):
    page = page_of(line, period)
    assert cut_at(iter([page] * 5), period + 8192) - period in LATE


@LINES
@pytest.mark.parametrize("length", [3700, 4200, 5400, 7000])
def test_a_draft_may_be_written_out_once_more(line, length):
    page = page_of(line, length)
    assert cut_at(iter([page] * 2), len(tokenizer().encode(page * 2))) is None


def person(chance):
    return {"name": chance.choice(NAMES), "city": chance.choice(CITIES), "job": chance.choice(JOBS)}


def rarely(chance, usual, rare, rate=0.02):
    return rare if chance.random() < rate else usual


RECORDS = {
    "JSON lines": lambda n, chance: json.dumps({"id": n, **person(chance)}) + "\n",
    "indented JSON": lambda n, chance: json.dumps(person(chance), indent=2) + ",\n",
    "JSON in a string": lambda n, chance: json.dumps(json.dumps(person(chance)) + "\n")[1:-1],
    "CSV": lambda n, chance: ",".join(person(chance).values()) + "\n",
    "CSV with spaces": lambda n, chance: ", ".join(person(chance).values()) + "\n",
    "Chinese CSV": lambda n, chance: (
        "，".join(
            chance.choice(pool)
            for pool in (["张三", "李四", "王小明"], ["北京大学", "上海交通大学"], ["工程师", "护士"])
        )
        + "\n"
    ),
    "a table": lambda n, chance: f"| {n} | {' | '.join(person(chance).values())} |\n",
    "YAML": lambda n, chance: "- name: {name}\n  city: {city}\n  job: {job}\n".format(**person(chance)),
    "names": lambda n, chance: f"{n}. {chance.choice(NAMES)} {chance.choice(CITIES)}\n",
    "labels": lambda n, chance: f"{n}. {chance.choice(['positive', 'negative', 'neutral'])}\n",
    "labels in sentences": lambda n, chance: f"Review {n} is {chance.choice(['positive', 'negative'])}.\n",
    "a rare label": lambda n, chance: (
        json.dumps(
            {"id": n, "reason": "It states a fact and no more.", "label": rarely(chance, "a", "b", 0.05)}
        )
        + "\n"
    ),
    "dice": lambda n, chance: f"{chance.randint(1, 6)}, ",
    "bits": lambda n, chance: chance.choice("01"),
    "a sparse matrix": lambda n, chance: json.dumps([rarely(chance, 0, 1, 0.005) for _ in range(40)]) + ",\n",
    "a tile map": lambda n, chance: "".join(rarely(chance, ".", "#") for _ in range(40)) + "\n",
    "tiles in words": lambda n, chance: (
        " ".join(rarely(chance, "grass", chance.choice(NAMES), 0.2) for _ in range(20)) + "\n"
    ),
    "DNA": lambda n, chance: "".join(chance.choices("ACGT", k=3)) + " ",
    "readings": lambda n, chance: f"{n},{chance.randint(20, 21)}\n",
    "readings in sentences": lambda n, chance: (
        f"On day {n} the sensor in the hall was read. It showed {chance.randint(15, 25)} degrees.\n"
    ),
    "a log": lambda n, chance: (
        f"INFO request {n} to the main server was answered in {chance.randint(1, 99)} ms\n"
    ),
    "a slow rise": lambda n, _: json.dumps({"t": n, "temp": round(20 + n / 10, 1)}) + "\n",
    "prices": lambda n, _: f"| {n} | Item {n} | ${n / 4:.2f} |\n",
    "values in turn": lambda n, _: f"{n},user{n},{20 + n % 7}\n",
    "few readings": lambda n, chance: f"On day {n}, the hall was at {chance.randint(20, 22)} degrees.\n",
    "tests": lambda n, chance: f"Test {n} on the staging server {chance.choice(['passed', 'failed'])}.\n",
    "people in sentences": lambda n, chance: (
        f"{n}. {chance.choice(NAMES)} works with {chance.choice(NAMES)} in {chance.choice(CITIES)}.\n"
    ),
    "symbols": lambda n, chance: f"| Review {n} | a verified purchase | {'★' * chance.randint(1, 5)} |\n",
    "paths": lambda n, chance: f"Scanning the file /srv/{chance.choice(JOBS)}/{chance.choice(NAMES)}.h\n",
    "a times table": lambda n, _: f"Seven times {n} is {7 * n}, as anyone can see.\n",
    "squares": lambda n, _: f"{n},{n * n}\n",
    "a grid of shapes": lambda n, _: f'<rect x="{n % 40 * 10}" y="{n // 40 * 10}" width="9" height="9"/>\n',
    "form letters": lambda n, chance: (
        f"Dear {''.join(chance.choices('abcdefghij', k=6)).title()},\n\n"
        f"{' '.join(SENTENCES['English'] * 7)}\n\n"
    ),
}


@pytest.mark.parametrize("kind", RECORDS)
def test_rows_that_differ_are_never_cut(kind):
    assert cut_at(rows(RECORDS[kind]), 30_000) is None


PROSE, ZEROS, NUMBERED = (lambda n, _: "Be kind to others. "), (lambda n, _: "0, "), NEAR_REPEATS["clauses"]


def long_cycle(n, _):
    return f"{NAMES[n % 10]} goes to {CITIES[n % 8]} as a {JOBS[n % 5]}.\n"


@pytest.mark.parametrize(
    ("given", "row", "cut"),
    [
        ({}, ZEROS, LATE),
        ({"loop_span": 1000}, ZEROS, range(1000, 1025)),
        ({"loop_span": 200}, ZEROS, range(200, 225)),
        ({"loop_span": 200}, PROSE, range(200, 225)),
        ({"loop_span": 200}, NUMBERED, LATE),
        *(({"loop_span": 9000}, row, range(9000, 10_000)) for row in (PROSE, ZEROS, NUMBERED)),
        ({"loop_copies": 24}, long_cycle, range(9000, 14_000)),
        ({"loop_copies": 4}, NUMBERED, LATE),
        ({"loop_max_period": 200}, long_cycle, [None]),
        ({"loop_max_period": 200}, PROSE, range(1000, 1025)),
    ],
)
def test_a_setting_that_the_operator_gave_holds_for_every_kind_of_loop(given, row, cut):
    assert cut_at(rows(row), 14_000, Settings(**given).loop_rule) in cut
