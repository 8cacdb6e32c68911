// Runs the model in this folder, and prints a line of JSON for each text.
//
//     npm install onnxruntime-node @huggingface/tokenizers
//     node predict.js "a text" "another"      // Or a text on each line of standard input.
//
// From JavaScript: `const { predict } = require("./predict.js")`, and then `await predict(text)`.
const { readFileSync } = require("node:fs");
const { join } = require("node:path");
const { createInterface } = require("node:readline");
const { Tokenizer } = require("@huggingface/tokenizers");
const ort = require("onnxruntime-node");

const beside = (name) => join(__dirname, name);
const json = (name) => JSON.parse(readFileSync(beside(name), "utf-8"));
const settings = json("predict.json");
const { labels } = settings;
const numbers = new Map(labels.map((label, number) => [label, number]));
const tokenizer = new Tokenizer(json("tokenizer.json"), json("tokenizer_config.json"));
const opening = ort.InferenceSession.create(beside("onnx/model.onnx"));

async function predict(text, textPair) {
  text = text.trim();
  if (settings.task === "classes") {
    const scores = logSoftmax((await run(...framed(settings.space + text, textPair?.trim())))[0]);
    return { label: labels[argmax(scores)], probability: Math.exp(Math.max(...scores)) };
  }
  const pattern = new RegExp(settings.words.replaceAll("{Han}", "{Script=Han}"), "gu");
  const places = [...text.matchAll(pattern)].map((match) => [match.index, match.index + match[0].length]);
  const [first, logits] = await read(places.map((place) => text.slice(...place)));
  return (settings.task === "tags" ? tag : extract)(text, places, first, logits);
}

const encode = (text) => tokenizer.encode(text, { add_special_tokens: false }).ids;
const argmax = (values) => values.indexOf(Math.max(...values));

function logSoftmax(logits) {
  const peak = Math.max(...logits);
  const total = peak + Math.log(logits.reduce((sum, logit) => sum + Math.exp(logit - peak), 0));
  return logits.map((logit) => logit - total);
}

// The ids and token types of a text or a pair. The longer text loses its end, where they do not fit.
function framed(text, textPair) {
  const [before, after] = settings.frame;
  const [first, second] = [encode(text), textPair ? encode(textPair) : []];
  const between = textPair ? settings.between : [];
  const [shorter, longer] = first.length > second.length ? [second, first] : [first, second];
  while (before.length + first.length + between.length + second.length + after.length > settings.context) {
    (longer.length > shorter.length ? longer : shorter).pop();
  }
  const ids = [...before, ...first, ...between, ...second, ...after];
  return [ids, ids.map((_, at) => Number(Boolean(textPair) && at > before.length + first.length))];
}

// A row of logits for each token, or one for the text.
async function run(ids, types) {
  const session = await opening;
  const given = { input_ids: ids, attention_mask: ids.map(() => 1), token_type_ids: types };
  const tensor = (values) => new ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, ids.length]);
  const { logits } = await session.run(Object.fromEntries(session.inputNames.map((name) => [name, tensor(given[name])])));
  const row = (_, at) => Array.from(logits.data.subarray(at * labels.length, (at + 1) * labels.length));
  return Array.from({ length: logits.size / labels.length }, row);
}

// The logits of the first position, and those of each word. A long text is read in overlapping windows.
async function read(words) {
  const pieces = words.map((word) => encode(settings.space + word)).map((ids) => (ids.length ? ids : [settings.unknown]));
  const [before, after] = settings.frame;
  const room = settings.context - before.length - after.length;
  const found = [];
  let [start, first] = [0, null];
  while (first === null || found.length < words.length) {
    while (start < found.length && pieces.slice(start, found.length + 1).flat().length > room) start += 1;
    const [ids, starts] = [[], []];
    for (const word of pieces.slice(start, start + room)) {
      if (starts.length && ids.length + word.length > room) break;
      starts.push(before.length + ids.length);
      ids.push(...word.slice(0, room));
    }
    const whole = [...before, ...ids, ...after];
    const [logits, stop] = [await run(whole, whole.map(() => 0)), start + starts.length];
    const overlap = stop === words.length ? 0 : Math.floor(starts.length / 4);
    const last = Math.max(found.length + 1, stop - Math.floor(overlap / 2));
    found.push(...starts.slice(found.length - start, last - start).map((at) => logits[at]));
    [first, start] = [first ?? logits[0], stop - overlap];
  }
  return [first, found];
}

// Viterbi's path among those that are valid BIO: its tags, its spans and its log-probability.
function bestSpans(logits, tags) {
  const scores = logits.map((row) => logSoftmax(tags.map((tag) => row[numbers.get(tag)])));
  const follows = (last, tag) => !tag.startsWith("I-") || last.slice(2) === tag.slice(2);
  let best = tags.map((tag) => (tag === "O" ? 0 : -Infinity));
  const pointers = scores.map((row) => {
    const reached = tags.map((tag) => best.map((score, last) => (follows(tags[last], tag) ? score : -Infinity)));
    best = reached.map((options, index) => Math.max(...options) + row[index]);
    return reached.map(argmax);
  });
  const backward = [argmax(best)];
  for (const pointer of pointers.reverse()) backward.push(pointer[backward.at(-1)]);
  const [path, spans] = [backward.slice(0, -1).reverse(), []];
  path.forEach((index, word) => {
    if (tags[index].startsWith("B-")) {
      spans.push({ kind: tags[index].slice(2), first: word, last: word, score: scores[word][index] });
    } else if (tags[index] !== "O") spans.at(-1).last = word;
  });
  return [path.map((index) => tags[index]), spans, Math.max(...best)];
}

// `start` and `end` count code points, as in Python.
function tag(text, places, first, logits) {
  const [tags, spans, score] = bestSpans(logits, labels);
  let [read, points] = [0, 0];
  const count = (at) => ([read, points] = [at, points + [...text.slice(read, at)].length])[1];
  const entities = spans.map(({ kind, first, last }) => {
    const [start, end] = [places[first][0], places[last][1]];
    return { label: kind, text: text.slice(start, end), start: count(start), end: count(end) };
  });
  return { words: places.map((place) => text.slice(...place)), labels: tags, probability: Math.exp(score), entities };
}

function extract(text, places, first, logits) {
  let total = 0;
  function choose(isWanted) {
    const options = labels.filter((label) => label[0] === "{" && isWanted(JSON.parse(label)));
    const scores = logSoftmax(options.map((label) => first[numbers.get(label)]));
    total += Math.max(...scores);
    return JSON.parse(options[argmax(scores)]);
  }
  const tool = choose((label) => "name" in label);
  const [, spans, score] = bestSpans(logits, ["O", ...tool.spans.flatMap((kind) => [`B-${kind}`, `I-${kind}`])]);
  const found = new Map();
  // Of several spans for one value, the likeliest is written last.
  const rank = (span) => (span.kind.includes("[] ") ? 0 : span.score);
  for (const span of spans.sort((left, right) => rank(left) - rank(right))) {
    const [, kind, name] = span.kind.match(/^(\S+) (.*)$/s);
    let value = text.slice(places[span.first][0], places[span.last][1]);
    if (!kind.startsWith("string")) {
      if (!new RegExp(`^(?:${settings.number})$`).test(value)) continue;
      value = Number(value.replaceAll(",", ""));
    }
    found.set(name, kind.endsWith("[]") ? [...(found.get(name) ?? []), value] : value);
  }
  for (const name of tool.choices) {
    const choice = choose((label) => label.argument === name);
    if ("value" in choice) found.set(name, choice.value);
  }
  const probability = Math.exp(total + score);
  return { name: tool.name, arguments: { ...tool.defaults, ...Object.fromEntries(found) }, probability };
}

async function main(texts) {
  for await (const text of texts.length ? texts : createInterface({ input: process.stdin })) {
    if (text.trim()) console.log(JSON.stringify({ text: text.trim(), ...(await predict(text)) }));
  }
}

module.exports = { predict };
if (require.main === module) main(process.argv.slice(2));
