"""The check: finding out how a module uses its tokens, by running it on a few with attention stubbed out."""
