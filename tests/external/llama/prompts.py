"""The test prompts. None of them was used to tune the continuation prompt."""

ANSWERS = {
    "prose": (
        "Explain how a refrigerator keeps food cold, in two paragraphs.",
        "Write a letter of about 180 words that asks a landlord to mend a roof.",
        "Explain to a child how a rainbow forms, in about 180 words.",
        "Tell a story of about 180 words about a baker who cannot sleep.",
        "Why do countries trade with each other? Two paragraphs.",
        "Describe a night train across a desert, in about 180 words.",
    ),
    "Chinese": (
        "用两段话介绍一下京杭大运河。",
        "请用三百字左右解释地震是怎样发生的。",
        "写一封三百字左右的信，向同事告别。",
        "请用两段话说明坚持运动有什么好处。",
        "写一篇三百字左右的短文，题目是《初雪》。",
        "用两段话介绍中国的园林艺术。",
    ),
    "list": (
        "Give nine numbered steps for painting a room, one sentence each.",
        "List ten things to ask before renting a flat, each with a short reason.",
        "Give eight bullet points on giving a good talk.",
        "List nine famous bridges, each with its city, year and length.",
        "Write a checklist of ten items for reviewing code, one sentence each.",
        "List eight common mistakes in cooking rice, each with a one-line fix.",
    ),
    "table": (
        "Make a Markdown table of twelve lakes with their country and area.",
        "Make a Markdown table of ten musical instruments: family, origin, material.",
        "Make a Markdown table of ten Git commands: name, purpose, an example.",
        "Make a Markdown table of a seven-day study plan with subject, hours and a goal.",
        "Make a Markdown table of ten novelists with years, country and one book.",
        "Make a Markdown table of ten vegetables: colour, season, a way to cook it.",
    ),
    "JSON": (
        "Give a JSON array of five students with id, name, course and grade.",
        "Write a web app manifest in JSON, with a name, colours and four icons.",
        "Give a JSON object for a hotel booking: guest, two rooms with prices, and dates.",
        "Give a JSON array of five volcanoes with name, country, height and last eruption.",
        "Write a JSON Schema for an invoice with number, date, total and a list of lines.",
        "Give a JSON array of four flights with number, origin, destination and crew.",
    ),
    "code": (
        "Write a Python function that flattens a nested dictionary, with a docstring.",
        "Write a JavaScript function that retries a promise, and show how it is used.",
        "Write a C function that counts the vowels of a string, with a small main.",
        "Write a Go function that merges two sorted slices, with a small main.",
        "Write a Python class for a circular buffer with append and pop.",
        "Write a Bash script that deletes log files older than a week, with comments.",
    ),
}
LONG_ANSWERS = (
    "Make a Markdown table of twenty-five animals with habitat, diet and lifespan.",
    "Give twenty-five numbered tips for saving money, one sentence each.",
    "Give a JSON array of ten cars with id, make, model and year.",
    "Write a Python class for a graph with add_edge, breadth-first and depth-first search.",
    "Write the SQL for seven tables of a hospital's database, with keys.",
    "Write an essay of 400 words on the history of clocks.",
)
"""These are truncated late, where the current block is too long to request again in full."""
FILES = (
    "Save a Python module that converts between Celsius, Fahrenheit and Kelvin as temperature.py.",
    "Save a README with install and usage sections for a weather CLI as README.md.",
    "Save a stylesheet for a blog, with rules for body, headings and links, as blog.css.",
    "Save a Python class for a bank account, with deposit and withdraw, as account.py.",
    "Save an HTML page with a contact form as contact.html.",
    "Save a JavaScript module with sum, mean and median functions as stats.js.",
    "Save a Python script that counts the lines and words of a file as count.py.",
    "Save a GitHub Actions workflow that tests a Python package as ci.yml.",
    "Save a Python queue class with enqueue, dequeue and size as fifo.py.",
    "Save a short code of conduct with four sections as CONDUCT.md.",
    "Save a C program that prints a multiplication table, with comments, as table.c.",
    "Save a Python module with functions for the area of four shapes as areas.py.",
)
WRITE = {
    "type": "function",
    "function": {
        "name": "write",
        "description": "Writes a file.",
        "parameters": {
            "type": "object",
            "properties": {"path": {"type": "string"}, "content": {"type": "string"}},
            "required": ["path", "content"],
        },
    },
}
