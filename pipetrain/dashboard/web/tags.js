// Tags and notes: showing them, and the dialog that changes them.

function renderTags(entry, pick) {
  const chip = (tag) =>
    pick ? el("button.chip", { onclick: () => pick(tag) }, tag) : el("span.chip", tag);
  const edit = { title: "Change its tags and note", onclick: () => editTags(entry) };
  return [
    entry.tags.map(chip),
    !saved && el("button.chip.faint.edit", edit, pick ? "+" : "Tags and note"),
  ];
}

function renderTagsAndNote(entry) {
  return [el("p", renderTags(entry)), entry.note && el("p.note-text", entry.note)];
}

function editTags({ key, tags, note }) {
  const [tagsField, noteField] = [
    el("input", { value: tags.join(", ") }),
    el("textarea", { rows: 4 }, note),
  ];
  const problem = el("p.caveat");
  const save = async (event) => {
    event.preventDefault();
    const wanted = tagsField.value
      .split(",")
      .map((tag) => tag.trim())
      .filter(Boolean);
    // Only what was changed here is sent, so a tag that was added elsewhere meanwhile stays.
    const change = {
      key,
      add: wanted.filter((tag) => !tags.includes(tag)),
      remove: tags.filter(
        (tag) => !wanted.some((kept) => kept.toLowerCase() === tag.toLowerCase()),
      ),
      note: noteField.value === note ? null : noteField.value,
    };
    try {
      await source.tags(change);
      dialog.close();
      requestUpdate();
    } catch (error) {
      problem.textContent = error.message;
    }
  };
  const cancel = el("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
  const form = el(
    "form",
    { onsubmit: save },
    el("h3", displayName(key)),
    el("label", "Tags, with commas between", tagsField),
    el("label", "Note", noteField),
    problem,
    el("span.buttons", el("button", "Save"), cancel),
  );
  const dialog = el("dialog", { onclose: () => dialog.remove() }, form);
  document.body.append(dialog);
  dialog.showModal();
}
