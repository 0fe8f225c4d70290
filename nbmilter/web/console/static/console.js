// Progressive enhancement: every page works without this file.
"use strict";

const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];

// Browsers restore checkboxes by index, which selects other messages once the list has changed.
// These forms opt out with autocomplete=off, and their state is restored by value instead.
for (const form of queryAll("form[autocomplete=off]")) {
  const checkboxes = queryAll("[type=checkbox][name]", form);
  const checkedValues = history.state?.checkedValues;
  for (const checkbox of checkedValues ? checkboxes : []) {
    checkbox.checked = checkedValues.includes(checkbox.value);
  }
  form.addEventListener("change", () => {
    const values = checkboxes.filter(({ checked }) => checked).map(({ value }) => value);
    history.replaceState({ checkedValues: values }, "");
  });
}

for (const label of queryAll("[data-select-all]")) {
  const form = label.closest("form");
  const selectAll = label.querySelector("input");
  const checkboxes = queryAll("input[name=id]", form);
  const updateSelectionCount = () => {
    const count = checkboxes.filter((checkbox) => checkbox.checked).length;
    selectAll.checked = count === checkboxes.length;
    selectAll.indeterminate = count > 0 && count < checkboxes.length;
    label.querySelector("span").textContent = count ? `${count} selected` : "Select all";
  };
  selectAll.addEventListener("change", () => {
    for (const checkbox of checkboxes) checkbox.checked = selectAll.checked;
  });
  form.addEventListener("change", updateSelectionCount);
  updateSelectionCount();
  label.hidden = false;
}

// Block a second submission, whose response would replace that of the first.
for (const form of queryAll("form[method=post]")) {
  form.addEventListener("submit", (event) => {
    if (event.submitter?.formMethod === "dialog") return;
    if (form.ariaBusy) event.preventDefault();
    form.ariaBusy = "true";
  });
  addEventListener("pageshow", () => (form.ariaBusy = null));
}

for (const select of queryAll("select[data-auto-submit]")) {
  select.addEventListener("change", () => select.form.requestSubmit());
}

for (const button of queryAll("[data-dismiss]")) {
  button.addEventListener("click", () => button.parentElement.remove());
  button.hidden = false;
}

for (const form of queryAll("form[data-live-preview]")) {
  let debounceTimer, latestUrl;
  const refreshPreview = async () => {
    if (!form.checkValidity()) return;
    const url = (latestUrl = `?${new URLSearchParams(new FormData(form))}`);
    const page = new DOMParser().parseFromString(await (await fetch(url)).text(), "text/html");
    const preview = page.getElementById("preview");
    if (url !== latestUrl) return;
    history.replaceState(null, "", url);
    if (preview) document.getElementById("preview").replaceChildren(...preview.children);
    else location.reload();
  };
  for (const slider of queryAll("input[type=range]", form)) {
    const numberInput = slider.previousElementSibling;
    slider.addEventListener("input", () => (numberInput.value = Number(slider.value).toFixed(1)));
    numberInput.addEventListener("input", () => (slider.value = numberInput.value || 10));
    slider.hidden = false;
  }
  form.querySelector("[data-manual-submit]").hidden = true;
  form.addEventListener("input", () => {
    clearTimeout(debounceTimer);
    debounceTimer = setTimeout(refreshPreview, 60);
  });
}

// After an action or a link back to the list, restore the page's last scroll position.
// This runs last, because the code above changes the layout.
{
  const parameters = [...new URLSearchParams(location.search)];
  const filters = parameters.filter(([name, value]) => value && name !== "token");
  const key = `scrollY ${location.pathname}?${new URLSearchParams(filters)}`;
  if (document.querySelector(".flash-messages") || sessionStorage.restoreScroll) {
    scrollTo(0, Number(sessionStorage[key] ?? 0));
  }
  delete sessionStorage.restoreScroll;
  addEventListener("pagehide", () => (sessionStorage[key] = scrollY));
  for (const link of queryAll("[data-restore-scroll]")) {
    link.addEventListener("click", () => (sessionStorage.restoreScroll = "true"));
  }
}
