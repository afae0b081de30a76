// E2B's own JavaScript SDKs against our server. test_e2b_lifecycle.py installs them and runs this.
import assert from 'node:assert/strict'
import { Sandbox } from '@e2b/code-interpreter'
import { Sandbox as Plain, Template } from 'e2b'

for (const name of ['E2B_API_URL', 'E2B_SANDBOX_URL']) {
  assert.equal(new URL(process.env[name]).hostname, '127.0.0.1')
}
const same = assert.deepEqual
const bytes = (text) => new TextEncoder().encode(text)
async function eventually(holds) {
  for (let tries = 0; !(await holds()); tries++) {
    assert.ok(tries < 1800, `never: ${holds}`)
    await new Promise((resolve) => setTimeout(resolve, 50))
  }
}

const metadata = { 'js key&': 'é =%' }
const box = await Sandbox.create({ metadata, envs: { A: 'a' }, timeoutMs: 900_000 })
const { commands, files, pty } = box

same((await commands.run('echo $A $B $(id -un) $PWD', { envs: { B: 'b' } })).stdout, 'a b user /home/user\n')
await assert.rejects(commands.run('exit 3'), { exitCode: 3 })
await assert.rejects(commands.run('sleep 600', { timeoutMs: 300 }), { name: 'TimeoutError' })
const cat = await commands.run('cat', { background: true, stdin: true })
await cat.disconnect()
assert.ok((await commands.list()).some((it) => it.pid === cat.pid))
const again = await commands.connect(cat.pid)
await commands.sendStdin(cat.pid, 'in')
await commands.closeStdin(cat.pid)
same((await again.wait()).stdout, 'in')
const sleeper = await commands.run('sleep 600', { background: true })
same([await sleeper.kill(), await commands.kill(sleeper.pid)], [true, false])

let screen = ''
const terminal = await pty.create({ cols: 80, rows: 24, onData() {} })
await terminal.disconnect()
const watched = await pty.connect(terminal.pid, { onData: (it) => (screen += Buffer.from(it)) })
await pty.resize(terminal.pid, { cols: 100, rows: 30 })
await pty.sendInput(terminal.pid, bytes('stty size; exit\n'))
await watched.wait()
assert.match(screen, /30 100/)
assert.ok(await pty.kill((await pty.create({ cols: 80, rows: 24, onData() {} })).pid))

const events = []
assert.ok(await files.makeDir('d'))
const watcher = await files.watchDir('d', (it) => events.push(`${it.type} ${it.name}`))
same((await files.write('d/f', 'é', { metadata: { k: 'v' } })).path, '/home/user/d/f')
await eventually(() => events.includes('write f'))
await watcher.stop()
await files.writeFiles([{ path: '/tmp/a "é"', data: '' }, { path: 'd/b', data: new Blob(['b']) }])
await files.write('d/z', 'z'.repeat(1 << 20), { gzip: true })
await files.write('d/s', new Blob(['streamed']).stream())
same([await files.read('d/f'), await files.read('/tmp/a "é"'), await files.read('d/s')], ['é', '', 'streamed'])
same((await files.read('d/z', { format: 'bytes' })).length, 1 << 20)
same(await new Response(await files.read('d/b', { format: 'stream' })).text(), 'b')
same((await files.list('d')).map((it) => it.name), ['b', 'f', 's', 'z'])
const { owner, mode, size, metadata: kept } = await files.getInfo('d/f')
same([owner, mode, size, kept], ['user', 0o644, 2, { k: 'v' }])
await files.rename('d/b', 'd/c')
await files.remove('d/z')
same([await files.exists('d/c'), await files.exists('d/z')], [true, false])
await assert.rejects(files.read('missing'), { name: 'FileNotFoundError' })

const form = new FormData()
form.append('file', new Blob(['signed']), 'any')
const signed = [await box.uploadUrl('u'), await box.downloadUrl('u', { useSignatureExpiration: 600 })]
assert.ok(signed.every((it) => it.startsWith(process.env.E2B_SANDBOX_URL)))
assert.ok((await fetch(signed[0], { method: 'POST', body: form })).ok)
same(await (await fetch(signed[1])).text(), 'signed')
assert.match(box.getHost(80), /^80-[0-9a-f]{32}\.localhost:\d+$/)

const ran = await box.runCode('x = 1; print("hi"); {"x": x}')
same([ran.logs.stdout.join(''), ran.results[0].json, ran.text], ['hi\n', { x: 1 }, "{'x': 1}"])
const context = await box.createCodeContext({ cwd: '/tmp' })
same((await box.runCode('x', { context })).error.name, 'NameError')
same((await box.listCodeContexts()).at(-1).id, context.id)
await box.restartCodeContext(context)
await box.removeCodeContext(context)

await box.setTimeout(800_000)
await box.updateNetwork({ denyOut: ['0.0.0.0/0'] })
same((await box.getInfo()).metadata, metadata)
assert.ok((await box.getMetrics())[0].memUsed > 0)
same([await box.pause(), await box.isRunning()], [true, false])
same((await (await Sandbox.connect(box.sandboxId)).runCode('x')).text, '1')

const snapshot = await box.createSnapshot()
same((await box.listSnapshots().nextItems())[0].snapshotId, snapshot.snapshotId)
const copies = [await Plain.create(snapshot.snapshotId), ...(await box.fork())]
const pages = Plain.list({ query: { metadata }, limit: 1 })
const listed = [...(await pages.nextItems()), ...(await pages.nextItems())]
same([listed.map((it) => it.sandboxId), pages.hasNext], [[copies[1].sandboxId, box.sandboxId], false])
for (const copy of copies) same([await copy.files.read('d/f'), await copy.kill()], ['é', true])
assert.ok(await Plain.deleteSnapshot(snapshot.snapshotId))

assert.deepEqual([await Template.exists('base'), await Template.exists('any')], [true, false])
await assert.rejects(Template.getTags('base'), /fumehood does not serve/)
await box.kill()
same(await box.isRunning(), false)
console.log('all passed')
