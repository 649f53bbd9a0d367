"""Kotlin source that holds a conversation with LlmModule, using only what ExecuTorch has had since 1.0."""

import unicodedata
from collections.abc import Sequence
from string import Template

from runner.device.guide.turns import REASONING_END, TurnFormat

_LONGEST_LITERAL = 10_000  # characters; a class file holds 65,535 bytes of one constant, at up to six a character
_ESCAPES = {"\\": "\\\\", '"': '\\"', "$": "\\$", "\n": "\\n", "\r": "\\r", "\t": "\\t"}
_CLASS = Template("""\
import org.pytorch.executorch.extension.llm.LlmCallback
import org.pytorch.executorch.extension.llm.LlmModule

class Conversation($parameters) {
    private val module = LlmModule($arguments)
    private val turns = mutableListOf<Pair<String, String>>()
    private val stops = listOf<String>($stops)

    fun send(text: String, onText: (String) -> Unit = {}): String {
        val message = $message
        while (true) {
            val reply = StringBuilder()
            var ran = false
            val callback = object : LlmCallback {
                override fun onResult(result: String) {
                    ran = true
                    val piece = stops.fold(result) { rest, stop -> rest.removeSuffix(stop) }
                    reply.append(piece)
                    onText(piece)
                }
            }
            // The runner keeps its position between calls, so each call starts afresh with the whole conversation.
            module.resetContext()
            // A reply that reaches the end of the context ends in an error, after its text.
            val run = runCatching { module.generate(prompt(message), $context, callback, false) }
            if (ran) {
                $remember
                return reply.toString()
            }
            if (turns.isEmpty()) throw IllegalStateException("No reply: is it too long?", run.exceptionOrNull())
            turns.removeAt(0)  // there was no room, so forget the oldest turn
        }
    }

$prompt
}
""")
_CHAT_PROMPT = Template("""\
    private fun prompt(message: String): String {
        if (turns.isEmpty()) return $first + message + $ask
        val earlier = turns.joinToString($between) { (user, reply) -> user + $answer + reply }
        return $opening + earlier + $last + message + $ask
    }""")
_RAW_PROMPT = "    private fun prompt(message: String) = {} + message"


def conversation_class(
    turns: TurnFormat | str, *, context: int, stops: Sequence[str], data_files: int, num_bos: int
) -> str:
    """`turns` is a text for a model with no chat template: what goes before each prompt, which then stands alone."""
    parameters, arguments = _constructor(data_files, num_bos)
    if isinstance(turns, str):
        message, remember, prompt = (
            "text",
            "// With no chat template, no turn is kept.",
            _RAW_PROMPT.format(kotlin_string(turns)),
        )
    else:
        kept = f".substringAfterLast({kotlin_string(REASONING_END)}).trimStart('\\n')" * turns.drops_reasoning
        message = "text" + ".trim()" * turns.trims
        remember = f"turns.add(message to reply.toString(){kept}{'.trim()' * turns.trims})"
        prompt = _CHAT_PROMPT.substitute(
            {key: kotlin_string(text) for key, text in vars(turns).items() if type(text) is str}
        )
    return _CLASS.substitute(
        parameters=parameters,
        arguments=arguments,
        stops=", ".join(map(kotlin_string, stops)),
        message=message,
        context=context,
        remember=remember,
        prompt=prompt,
    )


def kotlin_string(text: str) -> str:
    """An expression for exactly this text, with nothing in it that a terminal would act on."""
    parts = [text[start : start + _LONGEST_LITERAL] for start in range(0, len(text), _LONGEST_LITERAL)] or [""]
    quoted = ['"' + "".join(map(_escaped, part)) + '"' for part in parts]
    return quoted[0] if len(quoted) == 1 else f'listOf({", ".join(quoted)}).joinToString("")'


def _escaped(char: str) -> str:
    if char in _ESCAPES or (char.isprintable() and unicodedata.category(char) != "Mn"):
        return _ESCAPES.get(char, char)
    digits = char.encode("utf-16-be", "surrogatepass").hex()
    return "".join(f"\\u{digits[start : start + 4]}" for start in range(0, len(digits), 4))


def _constructor(data_files: int, num_bos: int) -> tuple[str, str]:
    """The class's parameters and LlmModule's arguments: the shortest form is the one that the most releases have."""
    parameters = ["modulePath: String", "tokenizerPath: String"]
    arguments = ["LlmModule.MODEL_TYPE_TEXT", "modulePath", "tokenizerPath", "temperature"]
    if data_files:
        name, kind = ("dataPath", "String") if data_files == 1 else ("dataFiles", "List<String>")
        parameters.append(f"{name}: {kind}")
        arguments.append(name)
    if num_bos:
        arguments += [*["listOf<String>()"] * (not data_files), str(num_bos), "0"]
    return ", ".join([*parameters, "temperature: Float = 0.8f"]), ", ".join(arguments)
