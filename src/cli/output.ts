import stringWidth from 'string-width';
import { toBytes } from '../redis/bytes';
import { commandLine, neutralize, printable, safeJson } from '../redis/quoting';

export function show(key: string | Buffer): string {
  return printable(toBytes(key));
}

export function suggest(command: string, key: string | Buffer, flags?: string): string {
  return `\`${commandLine(command, toBytes(key), flags)}\``;
}

export function orDash(value: number | null | undefined, format: (value: number) => string): string {
  return value === null || value === undefined ? '-' : format(value);
}

export function printLines(stream: NodeJS.WriteStream, lines: readonly string[]): void {
  if (lines.length > 0) stream.write(`${lines.map(neutralize).join('\n')}\n`);
}

/** A name that is not UTF-8 appears escaped, with its exact bytes beside it as `<field>Base64`. */
function spellOutBuffers(_: string, value: unknown): unknown {
  if (typeof value !== 'object' || value === null || Array.isArray(value)) return value;
  const entries = Object.entries(value).flatMap(([field, item]: [string, unknown]) =>
    Buffer.isBuffer(item)
      ? [
          [field, show(item)],
          [`${field}Base64`, item.toString('base64')],
        ]
      : [[field, item]],
  );
  return Object.fromEntries(entries);
}

export function toJson(value: unknown): string {
  return safeJson(JSON.stringify(value, spellOutBuffers, 2));
}

/** Columns whose cells start with a digit are aligned to the right. */
export function table(rows: readonly (readonly string[])[], indent = ''): string[] {
  const columns = (rows[0] ?? []).map((_, column) => {
    const cells = rows.map((row) => row[column] ?? '');
    const isNumeric =
      column > 0 &&
      cells.filter((cell) => /^([+-]?\d[\d.,]*( ?[\wµ%/]+)?|-|)$/.test(cell)).length >
        cells.length * 0.6 - 1 &&
      cells.some((cell) => /^[+-]?\d/.test(cell));
    return { width: cells.reduce((widest, cell) => Math.max(widest, stringWidth(cell)), 0), isNumeric };
  });
  const pad = (cell: string, column: number): string => {
    const gap = ' '.repeat(columns[column]!.width - stringWidth(cell));
    return columns[column]!.isNumeric ? gap + cell : cell + gap;
  };
  return rows.map((row) => (indent + row.map(pad).join('  ')).trimEnd());
}

export function facts(rows: readonly (readonly [string, string] | false | undefined)[]): string[] {
  const present = rows.filter((row) => row !== false && row !== undefined);
  const width = Math.max(...present.map(([name]) => name.length));
  return present.map(([name, value]) => `  ${name.padEnd(width)}  ${value}`);
}
