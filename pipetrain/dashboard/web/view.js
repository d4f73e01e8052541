// The state of the view. All of it is in the URL's fragment, so a link restores it.

const view = {
  get all() {
    return new URLSearchParams(location.hash.slice(1));
  },

  get(name) {
    return this.all.get(name);
  },

  get hidden() {
    return new Set(this.all.getAll("hide"));
  },

  get range() {
    const range = ["from", "to"].map((name) => parseFloat(this.get(name)));
    return range.every(Number.isFinite) && range[0] < range[1] ? range : null;
  },

  /** The address of this view with some changes. A null removes its key. */
  with(changes) {
    const all = this.all;
    for (const [name, value] of Object.entries(changes)) {
      all.delete(name);
      for (const item of [value].flat()) if (item) all.append(name, item);
    }
    return `#${all}`;
  },

  set(changes) {
    history.replaceState(null, "", this.with(changes));
    dispatchEvent(new Event("hashchange"));
  },

  /** The address of a run's page, a sweep's, or with `{}` that of all runs. */
  page(target) {
    return this.with({ run: null, sweep: null, from: null, to: null, errors: null, ...target });
  },

  show(keys, isShown) {
    const hidden = this.hidden;
    for (const key of keys) isShown ? hidden.delete(key) : hidden.add(key);
    this.set({ hide: [...hidden] });
  },

  get isDark() {
    const theme = this.get("theme");
    return theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  },
};

/** A key is a path from the dashboard's folder, which is "." itself. */
function displayName(key) {
  return key === "." ? document.body.dataset.title : key;
}
