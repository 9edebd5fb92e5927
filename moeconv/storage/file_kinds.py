"""What a file or a folder is, as far as its name tells. Letter case never matters."""

import re


def _any_of(*patterns: str) -> re.Pattern[str]:
    return re.compile("|".join(patterns), re.IGNORECASE)


_WEIGHT_SUFFIX = r"\.(safetensors|bin|pt|pth|ckpt|pkl|gguf|h5|msgpack|onnx|npz)(\.index\.json)?"
WEIGHTS = _any_of(rf".*{_WEIGHT_SUFFIX}")
# The names under which a loader looks for the weights of the model itself.
MAIN_WEIGHTS = _any_of(
    rf"(model|pytorch_model|tf_model|flax_model|consolidated)([-._].*)?{_WEIGHT_SUFFIX}", r".*\.gguf"
)

TOKENIZER = _any_of(
    r"(.*[-_])?(tokenizer|tekken)([-_.].*)?\.json",
    r"(.*[-_])?(vocab|merges)([-_.].*)?\.(json|txt|bpe)",
    r".*(token|piece|spm|bpe|vocab).*\.model(\.v\w+)?",
    r".*\.(tiktoken|spm)",
    r"(added_tokens|special_tokens_map|normalizer|emoji)\.json",
    r"bpe\.codes|dict\.txt",
)
TEMPLATE = _any_of(r".*\.jinja2?", r".*chat_template.*\.(json|txt)", r".*system_prompt\.txt")
SETTINGS = _any_of(
    r"(.*_)?(generation|tokenizer|processor|preprocessor|feature_extractor)_config\.json",
    r"(audio|image|video|vision|speech|sentence_bert)_config\.json",
    r"(configuration|modules|config_sentence_transformers)\.json",
)
CODE = _any_of(
    r"(modeling|modular|configuration|tokenization|encoding|feature_extraction|((image|video|audio)_)?processing)_\w+\.py",
    r"\w*(tool|tool_call|reasoning)_(parser|detector)\w*\.py",
)
LICENCE = _any_of(
    r"(.*[-_ ])?(licen[cs]es?|notices?|copying|copyright|patents|(use|usage)[-_ ]policy)"
    r"([-_ ][^.]*)?(\.\d+)*(\.(md|txt|rst|pdf|html|mit|apache|lesser))?",
    r"citation\.(cff|bib)",
)
CARD = _any_of(r"readme([-_.][a-z]{2}([-_][a-z]{2,4})?)?(\.(md|txt|rst))?", r"model_?card\.md")
PICTURE = _any_of(r".*\.(png|jpe?g|gif|svg|webp|avif|mp4|webm)")
# transformers' own code loads these, so nothing in the folder names them.
LOADED_BY_TRANSFORMERS = _any_of(r"spk_dict\.pt", r"custom_generate/(generate\.py|requirements\.txt)")
# What code or a config may bring along by naming it. Logs, scripts and data sets are not among these.
ASSET = _any_of(WEIGHTS.pattern, r".*\.(json|txt|ya?ml|model|vocab|npy|mvn|wav|ttf)")
SUB_MODEL_SETTINGS = _any_of(r"(config|params|hf_quant_config|quantize_config|quantization_config)\.(json|ya?ml)")
TRAINING_STATE = _any_of(
    r"(trainer_state|training_args|optimizer|scheduler|scaler|rng_state|(all|train|eval)_results)([-_.].*)?",
    r".*_(optim|model)_states\.pt",
)
SECRET = _any_of(
    r"\..*",
    r"id_(rsa|dsa|ecdsa|ed25519).*",
    r".*\.(pem|key|p12|pfx|ppk|jks|kdbx|env)",
    r"(.*[-_. ])?(token|keys?|auth|netrc|kubeconfig|cookies)(\.\w+)?",
    r".*(secret|credential|passw(or)?d|(api|access|private)[-_]?key|(hf|api|access|auth)[-_]?token(?!iz)).*",
    r".*service[-_]?account.*",
)

SUB_MODEL_FOLDER = _any_of(
    r"(.*[-_])?((de)?tokenizer|(pre)?processor|encoder|encoding|decoder|vocoder|codec|vae|projector|tower)([-_]\d+)?",
    r"(audio|speech|vision|visual|image|video|tts)[-_](model|head|embedding)",
    r"token2wav|talker|\d+_(pooling|dense|normalize)",
)
LICENCE_FOLDER = _any_of(r"licen[cs]es?")
# These hold a run's leftovers, or this model in another form.
WORK_FOLDER = _any_of(
    r"(checkpoints?|global_step|step|epoch)([-_]?\d+)?", r"original|gguf|metal|wandb|mlruns|runs|logs"
)


def is_secret(path: str) -> bool:
    return any(SECRET.fullmatch(part) for part in path.split("/"))
