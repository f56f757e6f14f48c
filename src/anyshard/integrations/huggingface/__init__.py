"""Models of transformers and PEFT, whose files have other names and shapes than their memory."""
