"""HTTP servers on loopback that stand in for engines which cannot run here, or that misbehave.

`Engine` runs a real model, and words its replies as each engine's source does.
"""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers


@contextmanager
def listening(answer):
    """`answer(route, body, headers)` gives data, or (status, data or bytes, headers), or None for 404."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            found = answer(self.path, json.loads(sent or "null"), self.headers)
            if not isinstance(found, tuple):
                found = (404, {"detail": "Not Found"}, {}) if found is None else (200, found, {})
            status, data, headers = found
            data = data if isinstance(data, bytes) else json.dumps(data).encode()
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

        do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.handle_error = lambda *_: None  # the client may hang up
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def words_folder(tiny, folder):
    """A model that writes whole words, so that its text can be read back as its tokens."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny)
    spelled = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "num_attention_heads": 2}
    config = transformers.AutoConfig.from_pretrained(
        tiny, num_hidden_layers=1, initializer_range=0.25, **sizes
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    with torch.no_grad():
        model.lm_head.weight *= torch.tensor(
            [3 if x[:1] == " " and x[1:].isalpha() else 0.1 for x in spelled]
        )[:, None]
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


class Engine:
    """`shape` is vllm, sglang, ollama, chat (OpenAI's chat route alone) or text (no log-probabilities)."""

    def __init__(
        self, shape, model, tokenizer, *, bos=False, reads=None, heat=1.0, when_busy=None, leaves_out=None
    ):
        self.shape, self.model, self.tokenizer = shape, model, tokenizer
        self._bos, self._reads, self._heat, self._when_busy = bos, reads, heat, when_busy
        self._leaves_out = leaves_out
        self._turn, self._waiting = threading.Lock(), []

    def __call__(self, route, body, _):
        if route == "/v1/models":
            owner = self.shape if self.shape in ("vllm", "sglang") else "library"
            return {
                "object": "list",
                "data": [{"id": "tiny:latest", "owned_by": owner, "max_model_len": 512}],
            }
        self._waiting.append(route)
        with self._turn, torch.no_grad():
            try:
                return getattr(self, self.shape)(route, body)
            finally:
                self._waiting.pop()

    def _ids(self, prompt, special=True):
        if not isinstance(prompt, str):
            return prompt
        return [self.tokenizer.bos_token_id] * (self._bos and special) + self.tokenizer(prompt)["input_ids"]

    def _chat(self, body):
        messages = json.loads(json.dumps(body["messages"]))
        for call in (call for message in messages for call in message.get("tool_calls", ())):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        options = {
            "add_generation_prompt": body.get("add_generation_prompt", True),
            "tools": body.get("tools"),
        }
        return self.tokenizer.apply_chat_template(messages, tokenize=False, **options)

    def _write(self, prompt, count, top, seed=None):
        """How many tokens were read, the text, and each step's token and best (id, log-probability)."""
        ids, steps = self._ids(prompt)[-(self._reads or 0) :], []
        cache = transformers.DynamicCache()
        model, new = self._when_busy if self._when_busy and len(self._waiting) > 1 else self.model, ids
        generator = torch.Generator().manual_seed(seed or 0)
        for _ in range(count):
            output = model(torch.tensor([new]), cache=cache, logits_to_keep=1)
            scores = output.logits[0, -1].float().log_softmax(-1)
            drawn = torch.multinomial((scores / self._heat).softmax(-1), 1, generator=generator)
            best = scores.topk(top)
            new = [int(best.indices[0] if seed is None else drawn)]
            steps.append((new[0], list(zip(best.indices.tolist(), best.values.tolist(), strict=True))))
        return len(ids), self.tokenizer.decode([token for token, _ in steps]), steps

    def _spelled(self, token):
        return self.tokenizer.decode([token])

    def _entries(self, steps):
        def entry(token, value):
            return {"token": self._spelled(token), "logprob": value}

        tops = [top for number, (_, top) in enumerate(steps) if number != self._leaves_out]
        return [{**entry(*top[0]), "top_logprobs": [entry(*pair) for pair in top]} for top in tops]

    def vllm(self, route, body):
        if route == "/tokenize":
            text = self._chat(body) if "messages" in body else body["prompt"]
            ids = self._ids(text, body.get("add_special_tokens", "prompt" in body))
            return {"count": len(ids), "max_model_len": 512, "tokens": ids, "token_strs": None}
        if route == "/detokenize":
            return {"prompt": self.tokenizer.decode(body["tokens"])}
        if route != "/v1/completions":
            return {"version": "0.11.0"} if route == "/version" else None
        assert body["logprobs"] <= 20
        read, text, steps = self._write(body["prompt"], body["max_tokens"], body["logprobs"])
        name = "token_id:{}".format if body.get("return_tokens_as_token_ids") else self._spelled
        logprobs = {
            "tokens": [name(token) for token, _ in steps],
            "token_logprobs": [top[0][1] for _, top in steps],
            "top_logprobs": [{name(token): value for token, value in top} for _, top in steps],
        }
        usage = {"prompt_tokens": read, "completion_tokens": len(steps)}
        return {"choices": [{"index": 0, "text": text, "logprobs": logprobs}], "usage": usage}

    def sglang(self, route, body):
        if route == "/v1/tokenize":
            return {"tokens": self._ids(body["prompt"], body["add_special_tokens"])}
        if route != "/generate":
            return None
        settings, prompt = body["sampling_params"], body.get("input_ids") or body["text"]
        assert (settings["temperature"], settings["top_k"], body["return_logprob"]) == (1, 1, True)
        read, text, steps = self._write(prompt, settings["max_new_tokens"], body["top_logprobs_num"])
        name = self._spelled if body["return_text_in_logprobs"] else lambda _: None
        tops = [[[value, token, name(token)] for token, value in top] for _, top in steps]
        meta = {"output_token_logprobs": [top[0] for top in tops], "output_top_logprobs": tops}
        return {"text": text, "meta_info": {"prompt_tokens": read, **meta}}

    def ollama(self, route, body):
        if route == "/api/chat":
            return {"_debug_info": {"rendered_template": self._chat(body)}}
        if route != "/api/generate":
            shown = {
                "details": {"quantization_level": "F32"},
                "parameters": 'stop "<|im_end|>"\ntemperature 0.6',
            }
            return {"/api/version": {"version": "0.13.0"}, "/api/show": shown}.get(route)
        assert body["raw"] and not body["stream"]
        read, text, steps = self._write(body["prompt"], body["options"]["num_predict"], body["top_logprobs"])
        return {
            "response": text,
            "logprobs": self._entries(steps),
            "prompt_eval_count": read,
            "eval_count": len(steps),
        }

    def chat(self, route, body):
        if route != "/v1/chat/completions":
            return None
        if body["top_logprobs"] > 5:
            return 400, {"error": {"message": "top_logprobs must be at most 5"}}, {}
        read, text, steps = self._write(self._chat(body), body["max_tokens"], body["top_logprobs"])
        choice = {
            "message": {"role": "assistant", "content": text},
            "logprobs": {"content": self._entries(steps)},
            "finish_reason": "length",
        }
        return {"choices": [choice], "usage": {"prompt_tokens": read, "completion_tokens": len(steps)}}

    def text(self, route, body):
        if route != "/v1/completions":
            return None
        read, text, steps = self._write(body["prompt"], body["max_tokens"], 1, body.get("seed"))
        usage = {"prompt_tokens": read, "completion_tokens": len(steps)}
        return {"choices": [{"text": text, "logprobs": None}], "usage": usage}
