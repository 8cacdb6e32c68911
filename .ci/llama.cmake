# The bindings load neither of these libraries for text, and they are over half of the build.
set(LLAMA_BUILD_COMMON OFF)
set(LLAVA_BUILD OFF)
