import { readFile } from 'node:fs/promises';
import { invalidArgument } from '../arguments';
import { toBytes } from '../redis/bytes';
import type { KeyRow, ScanReport } from './scan-report';

const KEY_LISTS = ['bigKeys', 'noticeKeys', 'topByBytes', 'topByElements', 'shardedKeys'] as const;

function isFigure(value: unknown): boolean {
  return value === null || Number.isFinite(value);
}

function isKeyList(rows: KeyRow[]): boolean {
  return (
    Array.isArray(rows) &&
    rows.every((row) => isName(row?.key) && isFigure(row.bytes) && isFigure(row.elements))
  );
}

function isTemplateList(rows: ScanReport['templates']): boolean {
  return Array.isArray(rows) && rows.every((row) => isName(row?.template) && Number.isFinite(row.bytes));
}

/** Checks the fields that `withGrowth` reads. */
function isReport(report: ScanReport | null): report is ScanReport {
  return (
    typeof report?.at === 'string' &&
    [report.keysScanned, report.bytesScanned].every(Number.isFinite) &&
    KEY_LISTS.every((list) => isKeyList(report[list])) &&
    isTemplateList(report.templates)
  );
}

function isName(name: unknown): boolean {
  return typeof name === 'string' || Buffer.isBuffer(name);
}

/** Undoes what `--json` does to a name that is not UTF-8. */
function reviveNames(this: Record<string, unknown>, field: string, value: unknown): unknown {
  const exact = this[`${field}Base64`];
  return typeof exact === 'string' ? Buffer.from(exact, 'base64') : value;
}

/** Reads what `keyshard scan --json` printed. */
export async function readReport(path: string): Promise<ScanReport> {
  const fail = (problem: string): never => {
    throw invalidArgument(`${path} is not a report from \`keyshard scan --json\`: ${problem}.`);
  };
  const bytes = await readFile(path).catch((error: Error) => fail(error.message));
  let report: ScanReport | null = null;
  try {
    const text = new TextDecoder('utf-8', { fatal: true }).decode(bytes);
    report = JSON.parse(text, reviveNames) as ScanReport | null;
  } catch (error) {
    if (error instanceof SyntaxError) fail(`it is not JSON (${error.message})`);
    else fail('it is not UTF-8 text; save it as UTF-8');
  }
  return isReport(report) ? report : fail('some of its fields are missing or wrong');
}

function difference(now: number | null, before: number | null): number | null {
  return now === null || before === null ? null : now - before;
}

/** Adds to each key and template how much it has grown since an earlier report. */
export function withGrowth(report: ScanReport, earlier: ScanReport): ScanReport {
  // A report of 0.1.0 names no database.
  const idOf = (database: number | undefined, name: string | Buffer): string =>
    `${database ?? report.databases[0]} ${toBytes(name)}`;
  const rowsBefore = new Map<string, KeyRow>(
    KEY_LISTS.flatMap((list) => earlier[list].map((row) => [idOf(row.database, row.key), row] as const)),
  );
  const bytesBefore = new Map(
    earlier.templates.map(({ database, template, bytes }) => [idOf(database, template), bytes]),
  );
  const grown = (row: KeyRow): KeyRow => {
    const before = rowsBefore.get(idOf(row.database, row.key));
    if (!before) return { ...row, growth: null };
    const elements = difference(row.elements, before.elements);
    const bytes = difference(row.bytes, before.bytes);
    return { ...row, growth: { elements, bytes } };
  };
  return {
    ...report,
    ...Object.fromEntries(KEY_LISTS.map((list) => [list, report[list].map(grown)])),
    templates: report.templates.map((row) => ({
      ...row,
      growthBytes: difference(row.bytes, bytesBefore.get(idOf(row.database, row.template)) ?? null),
    })),
    growth: {
      since: earlier.at,
      keys: report.keysScanned - earlier.keysScanned,
      bytes: report.bytesScanned - earlier.bytesScanned,
    },
  };
}
