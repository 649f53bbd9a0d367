// A stand-in for ExecuTorch's LlmModule, with the signatures of 1.0. It prints what it is given, in hexadecimal.
package org.pytorch.executorch.extension.llm

interface LlmCallback {
    fun onResult(result: String)
}

class LlmModule(modelType: Int, modulePath: String, tokenizerPath: String, temperature: Float) {
    private val takesPictures = modelType == MODEL_TYPE_TEXT_VISION
    private var fresh = false
    private var prefilled = ""

    fun resetContext() {
        fresh = true
    }

    fun prefillPrompt(prompt: String): Long {
        check(fresh && takesPictures)
        prefilled += prompt
        return 0
    }

    // A tile is printed as its first pixel.
    fun prefillImages(image: FloatArray, width: Int, height: Int, channels: Int): Long {
        check(image.size == width * height * channels)
        return prefillPrompt((0 until channels).joinToString(",", "{", "}") { "${image[it * width * height]}" })
    }

    fun generate(prompt: String, seqLen: Int, llmCallback: LlmCallback, echo: Boolean): Int {
        check((fresh || takesPictures) && !echo)
        fresh = false
        if (prompt.length > 4 * seqLen) throw RuntimeException("Generation failed")
        println((prefilled + prompt).toByteArray().joinToString("") { "%02x".format(it) })
        prefilled = ""
        listOf("<think>", "\nHm.\n", "</think>", "\n\nYes", ".", "<|im_end|>").forEach(llmCallback::onResult)
        return 0
    }

    companion object {
        const val MODEL_TYPE_TEXT = 1
        const val MODEL_TYPE_TEXT_VISION = 2
    }
}
