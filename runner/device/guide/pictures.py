"""How an app gives LlmModule a picture. ExecuTorch's runner neither scales, cuts nor marks one, so the app must."""

from string import Template
from typing import Any

from runner.device.guide.kotlin import kotlin_string
from runner.device.guide.turns import TurnFormat
from runner.images.processor import Processor
from runner.inspection.model import InspectedModel

_MARK = "\U0010fe00"
_STEPS = {
    "pictures": "use MODEL_TYPE_TEXT_VISION. The runner takes one finished tile a call, so the app has to:",
    "  turn": "the picture upright by its EXIF orientation, and put what is transparent on white",
    "  scale": "it to a longest edge of {longest_edge} (or less, for fewer tiles), then stretch it to whole tiles of "
    "{tile_size} by {tile_size}",
    "  cut": "it row by row, and add the whole picture as one more tile: up to {max_tiles} tiles of {tile_tokens} "
    "tokens. A grid of one tile is only that last one",
    "  normalise": "each level as (level * {rescale:.9g} - mean) / std, with mean {mean} and std {std}, into floats "
    "[3, {tile_size}, {tile_size}]: all red, all green, all blue",
    "  mark": 'each tile with {boundary_token}<row_R_col_C> before it, counting from 1. Write "\\n" after each row and '
    "another after the last, then {boundary_token}{overview_token} before the whole picture and {boundary_token} "
    "after it. Never send {image_token}",
    "  call": "prefillPrompt(text) and prefillImages(floats, {tile_size}, {tile_size}, 3) in turn, then "
    "generate(the rest). In this mode seqLen counts the prompt",
}
_CLASS = Template("""\
class PictureChat(modulePath: String, tokenizerPath: String, temperature: Float = 0.8f) {
    private val module = LlmModule(LlmModule.MODEL_TYPE_TEXT_VISION, modulePath, tokenizerPath, temperature)
    private val stops = listOf<String>($stops)
    private val mean = floatArrayOf($mean)
    private val std = floatArrayOf($std)

    /** Starts a conversation. The picture must be upright and opaque. A longestEdge of $size makes one tile of it. */
    fun ask(picture: Bitmap, question: String, longestEdge: Int = $edge, onText: (String) -> Unit = {}): String {
        val (columns, rows) = grid(picture.width, picture.height, longestEdge)
        val whole = Bitmap.createScaledBitmap(picture, columns * $size, rows * $size, true)
        module.resetContext()
        var text = $before
        if (columns * rows > 1) {
            for (row in 0 until rows) {
                for (column in 0 until columns) {
                    prefill(text + $boundary + "<row_$${row + 1}_col_$${column + 1}>", whole, column, row)
                    text = ""
                }
                text += "\\n"
            }
            text += "\\n"
        }
        prefill(text + $boundary + $overview, Bitmap.createScaledBitmap(whole, $size, $size, true), 0, 0)
        return reply($boundary + $after + question + $ask, onText)
    }

    /** Goes on from the last reply. The runner keeps its position, so the picture is not encoded again. */
    fun followUp(question: String, onText: (String) -> Unit = {}) = reply($between + question + $ask, onText)

    private fun grid(width: Int, height: Int, longestEdge: Int): Pair<Int, Int> {
        val ratio = maxOf(width, height).toDouble() / minOf(width, height)
        val shorterEdge = maxOf((longestEdge / ratio).toInt().let { it + it % 2 }, 1)
        val along = (longestEdge + $size - 1) / $size
        val across = maxOf(((along * $size / (longestEdge.toDouble() / shorterEdge)).toInt() + $size - 1) / $size, 1)
        return if (width >= height) along to across else across to along
    }

    private fun prefill(text: String, picture: Bitmap, column: Int, row: Int) {
        val pixels = IntArray($size * $size)
        picture.getPixels(pixels, 0, $size, column * $size, row * $size, $size, $size)
        val tile = FloatArray(3 * pixels.size) { index ->
            val channel = index / pixels.size
            val level = (pixels[index % pixels.size] shr (16 - 8 * channel)) and 255
            (level * $rescale - mean[channel]) / std[channel]
        }
        module.prefillPrompt(text)
        module.prefillImages(tile, $size, $size, 3)
    }

    private fun reply(text: String, onText: (String) -> Unit): String {
        val reply = StringBuilder()
        val callback = object : LlmCallback {
            override fun onResult(result: String) {
                val piece = stops.fold(result) { rest, stop -> rest.removeSuffix(stop) }
                reply.append(piece)
                onText(piece)
            }
        }
        module.generate(text, $context, callback, false)
        return reply.toString()
    }
}
""")


def picture_settings(subject: InspectedModel) -> dict[str, Any]:
    """The processor's settings, with the longest edge at which any picture fits the export's context."""
    processor, context = Processor.read(subject.program), subject.convention.context
    square = processor.layout((1, 1), processor.tiles_within(context))
    return {
        "tile_size": processor.tile_size,
        "tile_tokens": processor.tile_tokens,
        "longest_edge": square.scaled[0] if processor.splits else processor.tile_size,
        "max_tiles": square.tiles,
        "rescale": processor.rescale,
        "mean": processor.mean,
        "std": processor.std,
        "boundary_token": processor.boundary_token,
        "overview_token": processor.overview_token,
        "image_token": processor.image_token,
    }


def picture_steps(settings: dict[str, Any]) -> list[tuple[str, str]]:
    """The same in words, each with a label."""
    return [(label, step.format_map(settings)) for label, step in _STEPS.items()]


def with_picture_class(
    source: str, subject: InspectedModel, settings: dict[str, Any], turns: TurnFormat, stops: list[str]
) -> str:
    """`source` is that of the class for text, which has the other imports."""
    opening, _, ask = subject.vocabulary.picture_question(_MARK, settings["image_token"]).partition(_MARK)
    before, _, after = opening.partition(settings["image_token"])
    texts = {"before": before, "after": after, "ask": ask, "between": turns.between}
    texts |= {name: settings[f"{name}_token"] for name in ("boundary", "overview")}
    picture_class = _CLASS.substitute(
        {name: kotlin_string(text) for name, text in texts.items()},
        **{name: ", ".join(f"{value}f" for value in settings[name]) for name in ("mean", "std")},
        stops=", ".join(map(kotlin_string, stops)),
        size=settings["tile_size"],
        edge=settings["longest_edge"],
        rescale=f"{settings['rescale']:.9g}f",
        context=subject.convention.context,
    )
    return f"import android.graphics.Bitmap\n{source}\n{picture_class}"
