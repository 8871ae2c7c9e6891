"""examples/llm.cpp against transformers, on small random models of each family with tokenizers of that family's kind.

    family_test.py LLM [LLAMA_CPP_FOLDER]

With the folder of llama.cpp's programs, those also run each GGUF file.
"""

import copy
import inspect
import json
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

import gguf
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

PROGRAM, *LLAMA_CPP = sys.argv[1:]
# Prose that changes with nothing in this project.
PROSE = "\n".join(inspect.getdoc(module) for module in (json, re, subprocess, tempfile, unittest))
AWKWARD = (
    " He'll PAY $2024.50, WON'T he?'S  12  a   7 \n\n\t3\r\n x!?\n\n  y \n z\u00a0\u3000w <s>b</s></s> c ٣½x²"
    " 日本語。😀 e\u0301 \u212b q\u0307\u0323 \u1100\u1161\u11a8 \u0958 \u2581 (see) ...and '' 's 1234567  "
)
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
TEMPLATE = "{% for message in messages %}{{ message['content'] }}</s>{% endfor %}"
VOCABULARY, LENGTH, WINDOWS = 704, 64, 4


def byte_level(first, splits, **options):
    tokenizer = Tokenizer(models.BPE(**options))
    last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=splits)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([first, last])
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([PROSE, *[AWKWARD] * 20], trainer)
    return tokenizer


def with_opening(tokenizer):
    opening = [("<s>", tokenizer.token_to_id("<s>"))]
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=opening)
    return tokenizer


def smollm_tokenizer():
    return byte_level(pre_tokenizers.Digits(individual_digits=True), True)


def llama3_tokenizer():
    words = pre_tokenizers.Split(Regex(WORDS % r"\p{N}{1,3}"), "isolated")
    return with_opening(byte_level(words, False, ignore_merges=True))


def qwen_tokenizer():
    tokenizer = byte_level(pre_tokenizers.Split(Regex(WORDS % r"\p{N}"), "isolated"), False)
    tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def piece_tokenizer(is_old):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(PROSE.splitlines(), trainers.BpeTrainer(vocab_size=440, show_progress=False))
    learned = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *learned["vocab"]]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    merges = [tuple(merge) for merge in learned["merges"]]
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    if is_old:
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return with_opening(tokenizer)


LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 48}
FAMILIES = {
    "smollm": ("llama", smollm_tokenizer, {"tie_word_embeddings": True}),
    "llama2": (
        "llama",
        lambda: piece_tokenizer(True),
        {"attention_bias": True, "mlp_bias": True, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ),
    "llama3": ("llama", llama3_tokenizer, {"rope_parameters": {"rope_type": "llama3", "rope_theta": 500.0, **LLAMA3}}),
    "mistral": ("mistral", lambda: piece_tokenizer(False), {"sliding_window": None, "head_dim": 32}),
    "sliding": ("mistral", smollm_tokenizer, {"sliding_window": 9}),
    "qwen2": ("qwen2", qwen_tokenizer, {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", qwen_tokenizer, {"head_dim": 32}),
    "qwen3-sliding": (
        "qwen3",
        qwen_tokenizer,
        {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1},
    ),
}


def perplexity_in_llama_cpp(folder, model, text):
    options = ["-m", model, "-f", text, "-c", LENGTH, "-b", LENGTH, "--chunks", WINDOWS, "-t", 1]
    for _ in range(20):  # it may exit before its logging thread has written the last lines
        done = subprocess.run([f"{folder}/llama-perplexity", *map(str, options)], capture_output=True, check=True)
        if found := re.search(rb"PPL = (\S+)", done.stdout + done.stderr):
            return float(found[1])
    raise AssertionError(done.stderr)


class Family:
    def __init__(self, root, name):
        kind, make_tokenizer, settings = FAMILIES[name]
        self.folder, self.tokenizer = root / name, make_tokenizer()
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
        sizes |= {"vocab_size": VOCABULARY, "num_hidden_layers": 2, "max_position_embeddings": 512}
        self.end = self.tokenizer.token_to_id("</s>")
        torch.manual_seed(1)
        config = transformers.AutoConfig.for_model(kind, eos_token_id=self.end, **sizes, **settings)
        self.model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for key, value in self.model.named_parameters():
            value.copy_((torch.randn_like(value) * 0.2 + ("norm" in key)).bfloat16())
        stored = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        stored.load_state_dict(self.model.state_dict())
        stored.save_pretrained(self.folder, max_shard_size="100KB" if name == "llama3" else "1GB")
        self.tokenizer.save(str(self.folder / "tokenizer.json"))
        (self.folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": TEMPLATE}))
        self.text = self.folder / "text.txt"
        self.text.write_text(PROSE)

    def run(self, command, *options):
        return subprocess.run([PROGRAM, command, self.folder, *map(str, options)], capture_output=True, check=False)

    def output(self, command, *options):
        done = self.run(command, *options)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout.decode(errors="replace")

    def on_text(self, command, *options):
        return self.output(command, "--text", self.text, "--windows", WINDOWS, "--length", LENGTH, *options)

    def perplexity(self, *options):
        return float(self.on_text("score", *options).split()[1])

    def expected_perplexity(self, model=None, first=0):
        windows = torch.tensor(self.tokenizer.encode(PROSE).ids[: WINDOWS * LENGTH]).view(WINDOWS, LENGTH)
        for opening in self.tokenizer.encode("").ids:
            windows[:, 0] = opening
        logits = (model or self.model)(windows).logits[:, first:-1]
        return torch.nn.functional.cross_entropy(logits.transpose(1, 2), windows[:, first + 1 :]).exp().item()


class FamilyTest(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        transformers.logging.disable_progress_bar()
        cls.root = Path(cls.enterClassContext(tempfile.TemporaryDirectory()))
        cls.families = {name: Family(cls.root, name) for name in FAMILIES}

    def each(self, check, names=FAMILIES):
        for name in names:
            with self.subTest(name):
                check(self.families[name])

    def test_tokens(self):
        def check(family):
            for text in (AWKWARD + PROSE[:2000], "a" + AWKWARD):
                (self.root / "awkward.txt").write_bytes(text.encode())
                tokens = family.output("tokenize", "--text", self.root / "awkward.txt").split()
                self.assertEqual(list(map(int, tokens)), family.tokenizer.encode(text).ids)

        self.each(check)

    def test_perplexity(self):
        self.each(lambda family: self.assertAlmostEqual(family.perplexity() / family.expected_perplexity(), 1, 4))

    def test_generation_with_a_cache(self):
        def check(family):
            prompt = PROSE[:150]
            given = torch.tensor([family.tokenizer.encode(prompt).ids])
            made = family.model.generate(given, max_new_tokens=12, do_sample=False, pad_token_id=family.end)[
                0, given.shape[1] :
            ]
            pieces = [family.tokenizer.id_to_token(token) or "" for token in made.tolist() if token != family.end]
            text = family.output("generate", "--prompt", prompt, "--tokens", 12, "--temperature", 0)
            letters = re.sub("[^a-z]", "", "".join(pieces))
            self.assertGreater(len(letters), 3)
            self.assertEqual(re.sub("[^a-z]", "", text[len(prompt) :]), letters)

        self.each(check, ["smollm", "llama3", "sliding", "qwen3"])

    def test_an_average_of_bits_is_spent_and_the_model_packs_text(self):
        def check(family):
            model, letter = self.root / "model.safetensors", self.root / "letter.txt"
            summary = family.on_text("quantize", "--bits", 6.5, "--distil", 2, "--out", model)
            self.assertTrue(6.3 < float(re.search(r"with (\S+) bits", summary)[1]) <= 6.5, summary)
            self.assertAlmostEqual(family.perplexity("--model", model) / family.perplexity(), 1, delta=0.05)
            letter.write_bytes(AWKWARD[-80:].encode())
            family.output("pack", "--model", model, "--text", letter, "--out", self.root / "packed")
            family.output("unpack", "--model", model, "--packed", self.root / "packed", "--out", self.root / "back")
            self.assertEqual((self.root / "back").read_bytes(), letter.read_bytes())

            config = family.folder / "config.json"
            original = config.read_text()
            config.write_text(json.dumps(json.loads(original) | {"rms_norm_eps": 0.01}))
            refused = family.run("generate", "--model", model, "--prompt", "a")
            config.write_text(original)
            self.assertIn("whose config.json has another", str(refused.stderr))

        self.each(check, ["llama2", "qwen2"])

    def test_gguf_holds_the_weights_and_the_tokenizer(self):
        types = {
            "smollm": "q4_0",
            "llama2": "q5_0",
            "llama3": "q8_0",
            "mistral": "f16",
            "qwen2": "iq4_nl",
            "qwen3": "q8_0",
        }

        def check(family):
            kind, path = types[family.folder.name], family.folder / "model.gguf"
            family.on_text("quantize", "--type", kind, "--out", path)
            file = gguf.GGUFReader(path)
            self.assertEqual(file.fields["tokenizer.chat_template"].contents(), TEMPLATE)
            self.assertEqual(file.fields["tokenizer.ggml.tokens"].contents(300), family.tokenizer.id_to_token(300))
            architecture = file.fields["general.architecture"].contents()
            names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
            tensors = {tensor.name: tensor for tensor in file.tensors if tensor.name != "rope_freqs.weight"}
            self.assertEqual(tensors["blk.1.ffn_up.weight"].tensor_type.name, kind.upper())
            rounded = copy.deepcopy(family.model)
            for key, weight in rounded.named_parameters():
                tensor = tensors.pop(names.get_name(key, (".weight", ".bias")))
                stored = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                if architecture == "llama" and re.search("[qk]_proj", key):
                    stored = stored.unflatten(0, (-1, rounded.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
                error = (stored - weight).norm() / weight.norm()
                self.assertLess(error, {"f16": 1e-3, "q8_0": 0.02, "q5_0": 0.15}.get(kind, 0.25), key)
                weight.copy_(stored)
            self.assertEqual(tensors, {})
            for folder in LLAMA_CPP:
                found = perplexity_in_llama_cpp(folder, path, family.text)
                self.assertAlmostEqual(found / family.expected_perplexity(rounded, LENGTH // 2), 1, delta=0.02)

        self.each(check, types)

    def test_what_is_not_supported_is_refused_by_name(self):
        family = self.families["smollm"]
        quantize = ["quantize", "--text", family.text, "--windows", 1, "--length", 8, "--out"]
        for file, change, command, words in [
            ("config.json", {"model_type": "gemma"}, [*quantize, self.root / "a"], '"gemma"'),
            ("config.json", {"hidden_act": "gelu"}, [*quantize, self.root / "a"], '"gelu"'),
            ("config.json", {"rope_scaling": {"type": "yarn"}}, [*quantize, self.root / "a"], '"yarn"'),
            (
                "config.json",
                {"intermediate_size": 80},
                [*quantize, self.root / "a.gguf", "--type", "q4_0"],
                "rows of 80",
            ),
            ("tokenizer.json", {"normalizer": {"type": "NFKC"}}, ["tokenize", "--text", family.text], "NFKC"),
            ("config.json", {}, [*quantize, self.root / "a.gguf"], "needs --type"),
            ("config.json", {}, [*quantize, self.root / "a.gguf", "--type", "q4_k"], "'q4_k'"),
            ("config.json", {}, [*quantize, self.root / "a", "--bits", 2], "--bits must be at least"),
            ("config.json", {}, [*quantize, family.folder / "model.safetensors"], "would replace"),
        ]:
            before = (family.folder / file).read_text()
            (family.folder / file).write_text(json.dumps(json.loads(before) | change))
            done = family.run(*command)
            (family.folder / file).write_text(before)
            self.assertEqual(done.returncode, 1)
            self.assertIn(words, done.stderr.decode())


unittest.main(argv=sys.argv[:1])
