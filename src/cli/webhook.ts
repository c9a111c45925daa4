import { invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';
import type { ScanReport } from '../inspect/scan-report';
import { plural } from '../quantities';
import { toJson } from './output';

const TIMEOUT_MS = 10_000;
const MAX_KEYS_SENT = 100;

/** No message repeats the address: a webhook's path is its password. */
export function parseWebhook(text: string): URL {
  const url = URL.parse(text);
  if (url && /^https?:$/.test(url.protocol) && !url.username && !url.password) return url;
  throw invalidArgument('The webhook must be an http or https address, with no user name or password in it.');
}

/** `text` is for chat services, and holds no key name: they would read mentions and links in it. */
export async function sendWebhook(
  url: URL,
  { at, bigKeyCount, bigKeys, damagedKeys }: ScanReport,
): Promise<void> {
  const damage =
    damagedKeys.length > 0 ? `, and ${plural(damagedKeys.length, 'key')} that cannot be read` : '';
  const body = toJson({
    text: `keyshard scan found ${plural(bigKeyCount, 'key')} over a limit${damage}.`,
    at,
    bigKeyCount,
    bigKeys: bigKeys.slice(0, MAX_KEYS_SENT),
    damagedKeys: damagedKeys.slice(0, MAX_KEYS_SENT),
  });
  const request = {
    method: 'POST',
    body,
    headers: { 'content-type': 'application/json' },
    redirect: 'manual',
    signal: AbortSignal.timeout(TIMEOUT_MS),
  } as const;
  const problem = await fetch(url, request).then(
    async (response) => (
      await response.body?.cancel(),
      response.ok ? undefined : `it answered ${response.status}`
    ),
    (error: Error) => (error.cause as NodeJS.ErrnoException | undefined)?.code ?? error.name,
  );
  if (problem) {
    throw new KeyshardError('UNAVAILABLE', `The webhook at ${url.host} was not delivered: ${problem}.`);
  }
}
