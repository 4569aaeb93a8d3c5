"""Makes a site of the README, the manual, the examples and the docstrings.

The pages link to each other as plain files, so those from outside docs/ are added to
the site here, and the links to them are moved.
"""

import pathlib
import re

import griffe
from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parents[1]


def on_files(files, config):
    pages = {
        "index.md": (ROOT / "README.md").read_text("utf-8"),
        "changelog.md": (ROOT / "CHANGELOG.md").read_text("utf-8"),
    }
    index = ["# Examples\n"]
    for path in sorted((ROOT / "examples").glob("*.py")):
        code = path.read_text("utf-8")
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{code}```\n"
        summary = code.splitlines()[0].strip('"')
        index.append(f"- [{path.name}]({path.stem}.md): {summary}")
    pages["examples/index.md"] = "\n".join(index)
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    return files


def on_page_markdown(markdown, page, **_):
    markdown = re.sub(r"\]\((?:\.\./)?(examples/\w+)\.py\)", r"](\1.md)", markdown)
    markdown = re.sub(r"\]\((?:\.\./)?CHANGELOG\.md\)", "](changelog.md)", markdown)
    markdown = markdown.replace("](docs/", "](").replace(
        "](examples)", "](examples/index.md)"
    )
    if page.file.src_uri != "reference.md":
        return markdown
    package = griffe.load("tf_optim_extras", search_paths=[ROOT])
    paths = {str(name): f"{package.name}.{name}" for name in package.exports}
    paths["integrations.deepxde.train"] = f"{package.name}.integrations.deepxde.train"
    for name, path in paths.items():
        markdown = markdown.replace(f"`{name}`", f"[`{name}`][{path}]")
    entries = (
        f"::: {paths[name]}\n    options: {{heading: {name}, toc_label: {name}}}"
        for name in sorted(paths, key=str.lower)
    )
    return "\n\n".join([markdown, *entries])


class Doctests(griffe.Extension):
    """Shows a docstring's closing example as code."""

    def on_instance(self, *, obj, **_):
        if obj.docstring and ">>> " in obj.docstring.value:
            text, prompt, rest = obj.docstring.value.partition(">>> ")
            obj.docstring.value = f"{text}```pycon\n{prompt}{rest}\n```"
