import stringWidth from 'string-width';
import { toBytes } from '../redis/bytes';
import { commandLine, neutralize, printable, safeJson } from '../redis/quoting';

/** A key's name in a form that is safe to print. */
export function show(key: string | Buffer): string {
  return printable(toBytes(key));
}

/** A keyshard command for the operator to run, quoted for a shell, in backticks. */
export function suggest(command: string, key: string | Buffer, flags?: string): string {
  return `\`${commandLine(command, toBytes(key), flags)}\``;
}

export function orDash(value: number | null | undefined, format: (value: number) => string): string {
  return value === null || value === undefined ? '-' : format(value);
}

/** A line of a log. */
export function withTime(line: string): string {
  return `${new Date().toISOString()} ${line}`;
}

export function printLines(stream: NodeJS.WriteStream, lines: readonly string[]): void {
  if (lines.length > 0) stream.write(`${lines.map(neutralize).join('\n')}\n`);
}

/**
 * A replacer for JSON.stringify. A Buffer, which is a name that is not UTF-8, is written as escaped text, with its
 * exact bytes beside it as `<field>Base64`.
 */
function spellOutBuffers(_: string, value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  const entries: [string, unknown][] = [];
  for (const [field, item] of Object.entries(value)) {
    if (Buffer.isBuffer(item)) entries.push([field, show(item)], [`${field}Base64`, item.toString('base64')]);
    else entries.push([field, item]);
  }
  return Object.fromEntries(entries);
}

export function toJson(value: unknown): string {
  return safeJson(JSON.stringify(value, spellOutBuffers, 2));
}

/** A number with an optional unit, such as `1,200` or `+3.5 MB`; or a dash or nothing in its place. */
const FIGURE_OR_BLANK = /^([+-]?\d[\d.,]*( ?[\wµ%/]+)?|-|)$/;
const STARTS_WITH_NUMBER = /^[+-]?\d/;
const MIN_SHARE_OF_FIGURES = 0.6;

/**
 * Whether a column is mostly figures or blanks, with at least one number. One cell of text is not counted against it,
 * for the header.
 */
function isColumnOfFigures(cells: string[]): boolean {
  const figures = cells.filter((cell) => FIGURE_OR_BLANK.test(cell)).length;
  return (
    figures > cells.length * MIN_SHARE_OF_FIGURES - 1 && cells.some((cell) => STARTS_WITH_NUMBER.test(cell))
  );
}

/** Lines up the cells in columns. A column of figures is aligned to the right, unless it is the first. */
export function table(rows: readonly (readonly string[])[], indent = ''): string[] {
  const columns = (rows[0] ?? []).map((_, column) => {
    const cells = rows.map((row) => row[column] ?? '');
    const width = cells.reduce((widest, cell) => Math.max(widest, stringWidth(cell)), 0);
    return { width, isNumeric: column > 0 && isColumnOfFigures(cells) };
  });
  const pad = (cell: string, column: number): string => {
    const gap = ' '.repeat(columns[column]!.width - stringWidth(cell));
    return columns[column]!.isNumeric ? gap + cell : cell + gap;
  };
  return rows.map((row) => (indent + row.map(pad).join('  ')).trimEnd());
}

export type Fact = readonly [name: string, value: string];

/** An indented list of names and values, with the values lined up. */
export function facts(rows: readonly Fact[]): string[] {
  const width = Math.max(...rows.map(([name]) => name.length));
  return rows.map(([name, value]) => `  ${name.padEnd(width)}  ${value}`);
}
