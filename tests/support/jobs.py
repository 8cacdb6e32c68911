"""Examples of jobs for `distill`: an assistant's requests, with labels, tags or tool calls as their answers."""

import json
import random

CITIES = ["Oslo", "Lima", "New York", "San Jose", "Cairo", "Hanoi"]
FOODS = ["bread", "green tea", "rice", "olives"]


def requests(count, seed=0):
    """Each with its tool's name, which is None for small talk, and its arguments."""
    draw = random.Random(seed)
    for number in range(count):
        city, people, foods = (
            draw.choice(CITIES),
            draw.randint(2, 400),
            draw.sample(FOODS, draw.randint(1, 2)),
        )
        outside = draw.random() < 0.5
        yield [
            (f"weather in {city} now", "weather", {"city": city}),
            (
                f"book {people} seats {'outdoors' if outside else 'indoors'} at {city}",
                "book",
                {"people": people, "outside": outside, "city": city},
            ),
            (f"buy {' and '.join(foods)} please", "buy", {"items": foods}),
            (f"hello {draw.choice(['friend', 'there', 'again'])} {people}", None, {}),
        ][number % 4]


def chat(text, answer):
    said = {"content": answer} if isinstance(answer, str) else {"content": None, "tool_calls": answer}
    return {"messages": [{"role": "user", "content": text}, {"role": "assistant", **said}]}


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def call_chats(count, seed=0):
    return [
        chat(text, [call(name, arguments)] if name else "Hello!")
        for text, name, arguments in requests(count, seed)
    ]


def label_rows(count, seed=0):
    return [{"text": text, "label": name or "other"} for text, name, _ in requests(count, seed)]


def tagged(count, seed=0):
    """In CoNLL's format, with the cities as spans."""
    lines = []
    for text, _, arguments in requests(count, seed):
        city = arguments.get("city", "").split()
        lines += [
            f"{word}\t{'BI'[city.index(word)] + '-city' if word in city else 'O'}" for word in text.split()
        ]
        lines.append("")
    return "\n".join(lines) + "\n"


def write(path, rows):
    path.write_text(
        rows if isinstance(rows, str) else "".join(json.dumps(row) + "\n" for row in rows), "utf-8"
    )
    return path
