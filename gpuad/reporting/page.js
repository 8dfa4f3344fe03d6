"use strict";
// Strings from the data enter the DOM only as text, so a file name is never parsed as markup.
// The data comes from Section.script_data in section.py.
const PAGE_SIZE = 60;
// The layers of an image, bottom first: [key of the data URL, CSS class, alt text].
const IMAGE_LAYERS = [
  ["photo", "preview", "photo"],
  ["thumbnail", "thumbnail", "photo"],
  ["heat_map", "heat-map", "heat map"],
];
const dialog = document.querySelector("dialog");
const overlayToggle = dialog.querySelector(".overlay-toggle");
const compareNames = new Intl.Collator(undefined, { numeric: true }).compare;

function formatPercent(fraction) {
  return `${(100 * fraction).toFixed(1)}%`;
}

function formatScore(score) {
  return Math.abs(score) < 1000 ? String(Number(score.toPrecision(4))) : score.toFixed(0);
}

// A browser may deny storage to a local file, in which case the state lasts until a reload.
function loadState(key) {
  try {
    return JSON.parse(localStorage.getItem(key)) ?? {};
  } catch {
    return {};
  }
}

function storeState(key, state) {
  try {
    localStorage.setItem(key, JSON.stringify(state));
  } catch (error) {
    console.warn(`The marks cannot be stored: ${error}`);
  }
}

function createElement(tag, className, text) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  if (text) element.textContent = text;
  return element;
}

/** Create the element that stacks an image, its heat map and its defect boxes. */
function createImageFrame(image, verdict) {
  if (!image.photo && !image.thumbnail) return createElement("span", "placeholder", "no picture");
  const frame = createElement("span", verdict === "pass" ? "frame passed" : "frame");
  for (const [key, className, altText] of IMAGE_LAYERS) {
    if (!image[key]) continue;
    const layer = createElement("img", className);
    layer.src = image[key];
    layer.alt = altText;
    frame.append(layer);
  }
  // A thumbnail covers only the inspected box of the source image.
  const [left, top, width, height] = image.photo ? [0, 0, ...image.size] : image.inspected_box;
  frame.style.setProperty("--aspect-ratio", width / height);
  if (verdict !== "fail") return frame;
  for (const [boxLeft, boxTop, boxWidth, boxHeight] of image.defect_boxes) {
    const box = createElement("span", "defect-box");
    box.style.left = formatPercent((boxLeft - left) / width);
    box.style.top = formatPercent((boxTop - top) / height);
    box.style.width = formatPercent(boxWidth / width);
    box.style.height = formatPercent(boxHeight / height);
    frame.append(box);
  }
  return frame;
}

/** Render one section's gallery, and attach the event handlers of its controls. */
function initializeSection(section) {
  const findElement = (selector) => section.querySelector(selector);
  const { images, actions, threshold } = JSON.parse(findElement("script").textContent);
  const slider = findElement(".rate input");
  const stateKey = `gpuad-${document.body.dataset.reportId}-${section.id}`;
  const storedState = loadState(stateKey);
  // Maps an image's index to its true label, named as the option of `gpuad update`: "good" or
  // "defects".
  const corrections = new Map(storedState.corrections);
  let maxVisibleCount = PAGE_SIZE;
  // The slider's operating point, or null while the report's own threshold applies.
  let operatingPoint = null;

  function saveState() {
    const sliderIndex = operatingPoint ? slider.value : undefined;
    storeState(stateKey, { corrections: [...corrections], sliderIndex });
  }

  function getVerdict(image) {
    if (!operatingPoint || image.decision_score === null) return image.verdict;
    return image.decision_score > operatingPoint.threshold ? "fail" : "pass";
  }

  function countVerdict(verdict) {
    return images.filter((image) => getVerdict(image) === verdict).length;
  }

  function matchesFilter(image, filter) {
    if (filter === "all") return true;
    if (filter === "corrected") return corrections.has(image.index);
    if (filter === "changed") return getVerdict(image) !== image.verdict;
    return filter === getVerdict(image) || filter === image.highlight;
  }

  // The keys are the option values of the <select> element.
  const comparators = {
    rank: (a, b) => a.rank - b.rank,
    reverseRank: (a, b) => b.rank - a.rank,
    name: (a, b) => compareNames(a.name, b.name),
    index: (a, b) => a.index - b.index,
  };

  function createCorrectionCheckbox(image, verdict) {
    const trueLabel = corrections.get(image.index) ?? (verdict === "fail" ? "good" : "defects");
    const checkbox = createElement("input");
    checkbox.type = "checkbox";
    checkbox.checked = corrections.has(image.index);
    checkbox.onchange = () => {
      if (checkbox.checked) corrections.set(image.index, trueLabel);
      else corrections.delete(image.index);
      saveState();
      renderUpdateCommand();
    };
    const label = createElement("label", "correction");
    label.append(checkbox, trueLabel === "good" ? " It is really good" : " It is really defective");
    return label;
  }

  function createCaption(image) {
    const caption = createElement("figcaption", image.highlight && "highlighted");
    const verdict = getVerdict(image);
    if (image.highlight) caption.append(createElement("span", "highlight", image.highlight));
    caption.append(createElement("b", verdict.replace(" ", "-"), verdict));
    if (image.score !== null) caption.append(` ${formatScore(image.score)}`);
    if (image.reason && verdict !== "pass") caption.append(` ${image.reason}`);
    if (image.label) caption.append(createElement("span", "label", `label: ${image.label}`));
    caption.append(createElement("span", "muted name", image.name));
    if (actions && image.quoted_path && ["pass", "fail"].includes(verdict)) {
      caption.append(createCorrectionCheckbox(image, verdict));
    }
    return caption;
  }

  function openDialog(image, card) {
    const frame = createImageFrame(image, getVerdict(image));
    frame.onclick = () => overlayToggle.click();
    overlayToggle.parentElement.hidden = !image.heat_map;
    dialog.querySelector("figure").replaceChildren(frame, createCaption(image));
    // The dialog's checkbox may have changed the image's correction.
    dialog.onclose = () => card.lastChild.replaceWith(createCaption(image));
    dialog.showModal();
  }

  function createCard(image) {
    const card = createElement("figure", image.highlight && "highlighted");
    const button = createElement("button", "enlarge");
    button.append(createImageFrame(image, getVerdict(image)));
    button.ariaLabel = `Enlarge ${image.name}`;
    button.onclick = () => openDialog(image, card);
    card.append(button, createCaption(image));
    return card;
  }

  function renderGallery() {
    const filter = findElement(".filter").value;
    const matches = images.filter((image) => matchesFilter(image, filter));
    matches.sort(comparators[findElement(".sort").value]);
    const visibleImages = matches.slice(0, maxVisibleCount);
    findElement(".gallery").replaceChildren(...visibleImages.map(createCard));
    findElement(".count").textContent = `${visibleImages.length} of ${matches.length}`;
    findElement(".show-more").hidden = visibleImages.length === matches.length;
  }

  function resetPagination() {
    maxVisibleCount = PAGE_SIZE;
    renderGallery();
  }

  function renderUpdateCommand() {
    const extraArguments = [];
    const errors = new Set();
    for (const label of ["good", "defects"]) {
      const paths = [...corrections.keys()]
        .filter((index) => corrections.get(index) === label)
        .map((index) => images[index].quoted_path);
      if (paths.length === 0) continue;
      if (actions.update_errors[label]) errors.add(actions.update_errors[label]);
      else extraArguments.push(`--${label}`, ...paths);
    }
    const summary = `${corrections.size} marked as wrong.`;
    findElement(".update").hidden = corrections.size === 0;
    findElement(".update .command").hidden = extraArguments.length === 0;
    findElement(".update code").textContent = formatCommand(actions.update_command, extraArguments);
    findElement(".update p").textContent = [summary, ...errors].join(" ");
    findElement(".update .muted").hidden = extraArguments.length === 0;
  }

  /** Return a command that applies the threshold that the page displays. */
  function formatCommand(command, extraArguments) {
    return [command, (operatingPoint ?? actions).threshold_options, ...extraArguments].join(" ");
  }

  function renderThresholdLine(point) {
    // These are the coordinates of the histogram in page.html.
    const x = 10 + 440 * point.position;
    const line = findElement(".threshold");
    line.removeAttribute("hidden");
    line.setAttribute("transform", `translate(${x})`);
    const text = line.querySelector("text");
    text.textContent = `threshold ${formatScore(point.threshold)}`;
    text.setAttribute("x", x < 300 ? 4 : -4);
    text.setAttribute("text-anchor", x < 300 ? "start" : "end");
  }

  function applySlider({ hasMoved }) {
    const point = actions.operating_points[slider.value];
    const isModelThreshold = point.threshold === threshold;
    operatingPoint = hasMoved && !isModelThreshold ? point : null;
    let description = `At ${formatPercent(point.expected_fpr)} false alarms`;
    if (isModelThreshold) description += ", as now";
    else if (!hasMoved && threshold === null) description = "With no threshold";
    else if (!hasMoved) description = "With the threshold as set";
    findElement(".rate output").textContent =
      `${description}, ${countVerdict("fail")} of ${images.length} are rejected.`;
    const paths = actions.image_arguments ?? images.map((image) => image.quoted_path);
    findElement(".rate code").textContent = formatCommand(actions.predict_command, paths);
    findElement(".rate .command").hidden = !operatingPoint;
    if (!hasMoved) return;
    for (const verdict of ["pass", "fail"]) {
      findElement(`.summary .${verdict} b`).textContent = countVerdict(verdict);
    }
    findElement(".threshold-description").textContent = point.description;
    if (findElement(".histogram")) renderThresholdLine(point);
  }

  if (slider) {
    const points = actions.operating_points;
    const initialIndex = points.findLastIndex((point) => point.threshold >= threshold);
    slider.max = points.length - 1;
    slider.value = storedState.sliderIndex ?? Math.max(initialIndex, 0);
    slider.oninput = () => {
      applySlider({ hasMoved: true });
      saveState();
      renderUpdateCommand();
      renderGallery();
    };
    applySlider({ hasMoved: "sliderIndex" in storedState });
  }
  if (actions) renderUpdateCommand();
  findElement(".filter").onchange = resetPagination;
  findElement(".sort").onchange = resetPagination;
  findElement(".show-more").onclick = () => {
    maxVisibleCount += 4 * PAGE_SIZE;
    renderGallery();
  };
  renderGallery();
}

document.querySelectorAll("section").forEach(initializeSection);
for (const button of document.querySelectorAll(".copy")) {
  button.onclick = () => {
    const command = button.previousElementSibling;
    getSelection().selectAllChildren(command);
    navigator.clipboard?.writeText(command.textContent);
  };
}
overlayToggle.onchange = () => dialog.classList.toggle("hide-overlay", !overlayToggle.checked);
dialog.querySelector(".close").onclick = () => dialog.close();
dialog.onclick = (event) => {
  if (event.target === dialog) dialog.close();
};
