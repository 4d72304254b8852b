// Saves the JSON schemas that Zod writes, each with a value that fits.
//
//     npm install zod && node scripts/golden/zod_schemas.mjs > tests/golden/zod_schemas.json
//
// Given a JSON file of [name, text] pairs, it prints those that Zod refuses instead.

import { readFileSync } from "node:fs";
import * as z from "zod";

const tree = z.object({
  name: z.string(),
  get children() {
    return z.array(tree);
  },
});
const cat = z.object({ kind: z.literal("cat"), lives: z.int().min(1).max(9) });
const dog = z.object({ kind: z.literal("dog"), weight: z.number().positive() });

const cases = {
  email: [z.email().max(60), "a.b@example.com"],
  uuid: [z.uuid(), "123e4567-e89b-42d3-a456-426614174000"],
  url: [z.url(), "https://example.com/a?b=c"],
  date: [z.iso.date(), "2024-02-29"],
  time: [z.iso.time(), "23:59:01"],
  datetime: [z.iso.datetime({ offset: true }), "2024-02-29T10:00:00+01:00"],
  local: [z.iso.datetime({ local: true }), "2024-02-29T10:00:00Z"],
  duration: [z.iso.duration(), "P3DT4H"],
  ipv4: [z.ipv4(), "10.0.0.1"],
  ipv6: [z.ipv6(), "2001:db8::1"],
  hostname: [z.hostname(), "example.com"],
  base64: [z.base64(), "YWI="],
  ulid: [z.ulid(), "01ARZ3NDEKTSV4RRFFQ69G5FAV"],
  letters: [z.string().regex(/^\p{L}+$/u).min(2).max(40), "Zoë"],
  affixes: [z.string().startsWith("a").endsWith("z").includes("m"), "a m z"],
  steps: [z.number().multipleOf(0.5).min(-1).max(100), 2.5],
  integer: [z.int(), -42],
  record: [z.record(z.string().min(2), z.boolean()), { ab: true, cd: false }],
  keyed: [z.record(z.enum(["a", "b"]), z.null()), { a: null, b: null }],
  partial: [z.partialRecord(z.enum(["a", "b"]), z.null()), { b: null }],
  tuple: [z.tuple([z.string(), z.int()]), ["a", 1]],
  union: [z.discriminatedUnion("kind", [cat, dog]), { kind: "dog", weight: 0.5 }],
  tree: [tree, { name: "a", children: [{ name: "b", children: [] }] }],
  json: [z.json(), { a: [1, { b: null }] }],
};

if (process.argv[2]) {
  for (const [name, text] of JSON.parse(readFileSync(process.argv[2], "utf8"))) {
    if (!cases[name][0].safeParse(JSON.parse(text)).success) console.log(name, text);
  }
} else {
  const lines = Object.entries(cases).map(
    ([name, [schema, value]]) => `${JSON.stringify(name)}: ${JSON.stringify([z.toJSONSchema(schema), schema.parse(value)])}`,
  );
  console.log(`{\n${lines.join(",\n")}\n}`);
}
