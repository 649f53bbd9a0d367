// A stand-in for ExecuTorch's LlmModule, with the signatures of 1.0. It prints what it is given, in hexadecimal.
package org.pytorch.executorch.extension.llm

interface LlmCallback {
    fun onResult(result: String)
}

class LlmModule(modelType: Int, modulePath: String, tokenizerPath: String, temperature: Float) {
    private var fresh = false

    fun resetContext() {
        fresh = true
    }

    fun generate(prompt: String, seqLen: Int, llmCallback: LlmCallback, echo: Boolean): Int {
        check(fresh && !echo)
        fresh = false
        if (prompt.length > 4 * seqLen) throw RuntimeException("Generation failed")
        println(prompt.toByteArray().joinToString("") { "%02x".format(it) })
        listOf("<think>", "\nHm.\n", "</think>", "\n\nYes", ".", "<|im_end|>").forEach(llmCallback::onResult)
        return 0
    }

    companion object {
        const val MODEL_TYPE_TEXT = 1
    }
}
