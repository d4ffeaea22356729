"""OpenAI's completions."""

from router.apis.openai import OpenAiStyle


class Completions(OpenAiStyle):
    name = "completions"
