"""The paths that are forwarded. Anything else, vLLM's control paths above all, stays out of reach."""

from router.apis.base import Api
from router.apis.chat import Chat
from router.apis.completions import Completions, Generate, SglangGenerate
from router.apis.messages import Messages, MessagesUtility
from router.apis.opaque import Opaque, Pooling, Upload, Utility
from router.apis.responses import Responses

CHAT = Chat()
COMPLETIONS = Completions()
MESSAGES = Messages()
RESPONSES = Responses()

_RENDER_PATHS = (
    *("/v1/chat/completions/render", "/v1/completions/render", "/v1/responses/render"),
    *("/v1/chat/completions/derender", "/v1/completions/derender"),
)

ROUTES: dict[str, Api] = {
    "/v1/chat/completions": CHAT,
    "/v1/completions": COMPLETIONS,
    "/v1/messages": MESSAGES,
    "/v1/responses": RESPONSES,
    "/inference/v1/generate": Generate(),
    "/generate": SglangGenerate(),
    "/v1/chat/completions/batch": Opaque("chat_batch"),
    "/invocations": Opaque("invocations"),
    "/cohere/v2/chat": Opaque("cohere_chat", salted=False),
    "/v1/embeddings": Pooling("embeddings"),
    "/v2/embed": Pooling("embeddings", salted=False),  # vLLM accepts a salt here, then drops it
    "/pooling": Pooling("pooling"),
    "/classify": Pooling("classify"),
    **dict.fromkeys(("/score", "/v1/score"), Pooling("score")),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), Pooling("rerank")),
    "/generative_scoring": Pooling("score", salted_since=(0, 36)),
    **dict.fromkeys(("/v1/decisions", "/v1/systemone"), Pooling("decisions")),
    **dict.fromkeys(("/v1/audio/transcriptions", "/v1/audio/translations"), Upload("audio", salted=False)),
    **dict.fromkeys(("/tokenize", "/detokenize"), Utility("tokenize")),
    **dict.fromkeys(_RENDER_PATHS, Utility("render")),
    "/v1/messages/count_tokens": MessagesUtility("tokenize"),
    "/v1/messages/render": MessagesUtility("render"),
}

DEFAULT: Api = CHAT
"""For the shape of errors on any other path."""
