"""Small chat templates, one for each way in which published ones behave."""

MARKERS = ["<think>", "</think>", "<call>", "</call>", "<result>", "</result>", "<user>", "<bot>", "<tool>", "<done>"]

_CALLS = (
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}</call>{% endfor %}"
)
_BODY = "{{ m.content }}" + _CALLS
_EACH, _END = "{% for m in messages %}", "{% endfor %}"
_LAST_USER = (
    "{% set n = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set n.user = loop.index %}{% endif %}{% endfor %}"
)


def _prompt(text):
    return "{% if add_generation_prompt %}" + text + "{% endif %}"


PLAIN = _EACH + "<s>{{ m.role }}\n" + _BODY + "</s>{{ '\n' }}" + _END + _prompt("<s>assistant\n")
# The system text goes into the user's turn, and only while that is the last message.
MOVES_SYSTEM = (
    "{% for m in messages[1:] %}{% if m.role == 'assistant' %} " + _BODY + "</s>{% else %}<user>"
    "{% if loop.last and m.role == 'user' %}{{ messages[0].content }} {% endif %}{{ m.content }}<bot>{% endif %}" + _END
)
# Thoughts are kept only after the last user message, and the prompt opens one.
ERASES_THOUGHTS = (
    _LAST_USER + _EACH + "<s>{{ m.role }}\n{% if m.role == 'assistant' and loop.index > n.user %}"
    "<think>{{ m.reasoning_content }}</think>{% endif %}" + _BODY + "</s>" + _END + _prompt("<s>assistant\n<think>")
)
# The last answer ends with another token than it has later, and a call with a third.
CHANGES_STOP = (
    _EACH + "<s>{{ m.role }}\n" + _BODY + "{% if m.tool_calls %}<tool>"
    "{% elif loop.last and m.role == 'assistant' %}<done>{% else %}</s>{% endif %}" + _END + _prompt("<s>assistant\n")
)
# A result is inside the assistant's turn, which stops at the marker that opens it.
RESULT_INSIDE = (
    _EACH + "{% if m.role == 'tool' %}{{ m.content }}</result>{% else %}"
    "{% if loop.first or loop.previtem.role != 'tool' %}<s>{{ m.role }}\n{% endif %}"
    + _BODY
    + "{{ '<result>' if m.tool_calls else '</s>' }}{% endif %}"
    + _END
    + _prompt("{% if messages[-1].role != 'tool' %}<s>assistant\n{% endif %}")
)
# Nothing ends a turn but the next role's marker.
NEXT_MARKER = (
    _EACH
    + "{{ {'system': '<s>', 'user': '<user>', 'tool': '<tool>', 'assistant': '<bot>'}[m.role] }}"
    + _BODY
    + _END
    + _prompt("<bot>")
)
NO_MARKERS = _EACH + "{{ m.role }}:" + _BODY + "{{ '\n' }}" + _END + _prompt("assistant:")
ALWAYS_PROMPTS = _EACH + "<s>{{ m.role }}\n" + _BODY + "<done>" + _END + "<s>assistant{{ '\n' }}"
ENDS_TWICE = PLAIN.replace("</s>", "<done>") + "{% if not add_generation_prompt %}</s>{% endif %}"
# The tags take in the header, and leave out a signature and the stop token.
TAGGED = (
    _EACH + "{% if m.role == 'assistant' %}{% generation %}<s>assistant\n" + _BODY + "{% endgeneration %} (signed)"
    "{% else %}<s>{{ m.role }}\n{{ m.content }}{% endif %}</s>" + _END + _prompt("<s>assistant\n")
)
# The prompt closes the thought, unless thinking is turned on.
THINKS_ON_REQUEST = (
    _EACH
    + "<s>{{ m.role }}\n{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    + _BODY
    + "</s>"
    + _END
    + _prompt("<s>assistant\n<think>{{ '' if enable_thinking else '</think>' }}")
)
# The prompt opens a thought, which is erased even from the last turn.
NEVER_WRITES_THOUGHTS = (
    _EACH + "<s>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}</s>" + _END + _prompt("<s>assistant\n<think>")
)
