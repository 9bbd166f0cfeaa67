// The page's data, for the type checker. `report/page/mod.rs`, `report/watch/data.rs` and the command write it.

declare const htmPreact: any;
declare const uPlot: any;

type Typed = { target: HTMLInputElement };
type Layer = { levels: (number | null)[]; colour: string; fill: string };
type Call = { name: string; bytes: number; calls: Map<number, Call>; caller?: Call };

type Holder = { label: string; description: string; is_rising: boolean | null; growth_bytes_since_first: number; series: number[] };
type Flames = { names: string[]; stacks: number[][]; left_out_stacks: number; left_out_bytes: number };
type Watch = {
  program: string;
  summary: string;
  reports: number;
  seconds: number[];
  heap: number[];
  holders: Holder[];
  grown: Flames;
  peak: Flames;
} & Record<"resident" | "descriptors" | "threads" | "tasks", (number | null)[]>;

type Source = { file: string; line: number; first_line: number; lines: string[] };
type Example = {
  kind: "cycle" | "direct";
  description: string;
  members: { type: string | null; bytes: number }[];
  edges: { field: string | null }[];
  source?: Source;
};
type Cause = { bytes: number; blocks: number; tests: string[]; example: Example };

type Summary = {
  title: string;
  checked: string[];
  not_checked: Record<string, string>;
  with_heap_errors: string[];
  cause_count: number;
  leaked_bytes: number;
  heap_errors?: { tests: string[]; report: string }[];
  live?: { bytes: number; blocks: number };
  retainers?: { description: string }[];
} & Partial<Record<"allowed" | "failures" | "unused_rules" | "unused_entries", string[]>> &
  Partial<Record<"status" | "known" | `${"checked" | "heap_errors" | "unused_rules" | "unused_entries"}_count`, number>>;

type Data = { summary: Summary; causes: Cause[]; watches: Watch[] };
