// @ts-check
// The page's scripts are joined into one module, in the order that `template.rs` has.
// Preact sets every value as text, so no name from the program can become markup.

const { html, render, useState, useEffect, useRef, useMemo } = htmPreact;

/** @param {number} bytes */
function size(bytes) {
  if (Math.abs(bytes) < 10000) return count(Math.round(bytes), "byte");
  const power = Math.min(3, Math.floor(Math.log2(Math.abs(bytes)) / 10));
  return `${(bytes / 1024 ** power).toFixed(1)} ${["", "KiB", "MiB", "GiB"][power]}`;
}

/** @param {number} bytes */
function change(bytes) {
  return (bytes < 0 ? "" : "+") + size(bytes);
}

/** @param {number} number @param {string} noun */
function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/** @param {string} filter In lower case. @param {...string} texts */
function matches(filter, ...texts) {
  return texts.some((text) => text.toLowerCase().includes(filter));
}

/** @param {string} text @param {number} most */
function shorten(text, most) {
  return text.length > most ? `${text.slice(0, most - 1)}…` : text;
}
