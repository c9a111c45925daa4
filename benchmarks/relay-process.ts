// Stands for a network between clients and a server on loopback: it passes each request on after a delay, and each
// reply at once. Node's timers count whole milliseconds, so it keeps time by short sleeps and by polling the clock.
import { type AddressInfo, connect, createServer, type Socket } from 'node:net';
import { HOST } from '../test/support/server';

export interface RelayTask {
  serverPort: number;
  delayMs: number;
}

interface Delayed {
  readonly dueAt: number;
  readonly server: Socket;
  readonly bytes: Buffer;
}

/** A sleep blocks the event loop, so it is short: what arrives meanwhile is noticed only after it. */
const SLEEP_MS = 0.02;
/** A sleep may overrun by about this much, so the end of a wait is spent polling. */
const OVERRUN_MS = 0.1;

const { serverPort, delayMs } = JSON.parse(process.argv[2]!) as RelayTask;
const neverSignalled = new Int32Array(new SharedArrayBuffer(4));
/** Oldest first, which is also the order in which they fall due. */
const delayed: Delayed[] = [];

/** Runs once in each pass of the event loop, for as long as any request is delayed. */
function sendWhatIsDue(): void {
  while (delayed.length > 0 && delayed[0]!.dueAt <= performance.now()) {
    const { server, bytes } = delayed.shift()!;
    server.write(bytes);
  }
  if (delayed.length === 0) return;
  // Polling all the time would take a core from the client and the server that are being measured.
  const leftMs = delayed[0]!.dueAt - performance.now();
  if (leftMs > OVERRUN_MS) Atomics.wait(neverSignalled, 0, 0, SLEEP_MS);
  setImmediate(sendWhatIsDue);
}

function relay(client: Socket): void {
  const server = connect({ port: serverPort, host: HOST, noDelay: true });
  client.on('data', (bytes: Buffer) => {
    if (delayed.length === 0) setImmediate(sendWhatIsDue);
    delayed.push({ dueAt: performance.now() + delayMs, server, bytes });
  });
  server.pipe(client);
  const closeBoth = (): void => {
    client.destroy();
    server.destroy();
  };
  for (const socket of [client, server]) socket.on('error', closeBoth).on('close', closeBoth);
}

const listener = createServer({ noDelay: true }, relay);
listener.listen(0, HOST, () => process.send!((listener.address() as AddressInfo).port));
process.on('disconnect', () => process.exit());
