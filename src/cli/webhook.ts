import { invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';
import type { ScanReport } from '../inspect/scan-report';
import { plural } from '../quantities';
import { toJson } from './output';

const TIMEOUT_MS = 10_000;
const MAX_KEYS_SENT = 100;

/** Checks the URL of a webhook. No error quotes the whole URL, because a webhook's path acts as its password. */
export function parseWebhook(text: string): URL {
  const url = URL.parse(text);
  if (url && /^https?:$/.test(url.protocol) && !url.username && !url.password) return url;
  throw invalidArgument('The webhook must be an http or https address, with no user name or password in it.');
}

/** Resolves to what went wrong, or to undefined if the body was delivered. */
async function post(url: URL, body: string): Promise<string | undefined> {
  let response: Response;
  try {
    response = await fetch(url, {
      method: 'POST',
      body,
      headers: { 'content-type': 'application/json' },
      redirect: 'manual',
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
  } catch (error) {
    const { cause, name } = error as Error;
    return (cause as NodeJS.ErrnoException | undefined)?.code ?? name;
  }
  await response.body?.cancel();
  return response.ok ? undefined : `it answered ${response.status}`;
}

/**
 * Posts a scan's findings as JSON. The field `text` is a summary for chat services. It names no keys, since a chat
 * service could take a key's name for a mention or a link.
 */
export async function sendWebhook(
  url: URL,
  { at, bigKeyCount, bigKeys, damagedKeys, refusingKeys }: ScanReport,
): Promise<void> {
  const damage =
    damagedKeys.length > 0 ? `, and ${plural(damagedKeys.length, 'key')} that cannot be read` : '';
  const refusing =
    refusingKeys.length > 0 ? `, and ${plural(refusingKeys.length, 'key')} that refused a call` : '';
  const body = toJson({
    text: `keyshard scan found ${plural(bigKeyCount, 'key')} over a limit${damage}${refusing}.`,
    at,
    bigKeyCount,
    bigKeys: bigKeys.slice(0, MAX_KEYS_SENT),
    damagedKeys: damagedKeys.slice(0, MAX_KEYS_SENT),
    refusingKeys: refusingKeys.slice(0, MAX_KEYS_SENT),
  });
  const problem = await post(url, body);
  if (problem) {
    throw new KeyshardError('UNAVAILABLE', `The webhook at ${url.host} was not delivered: ${problem}.`);
  }
}
